// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../plan/matrix.hpp"

#include <cstdint>

namespace fusestep::detail {

/// The coefficients of one iteration.
struct Quintic {
  double a, b, c;
  double a_times_next_a;
};

/// Runs `steps` iterations of X <- (a I + b A + c A A) X on each of `count` matrices, with A = X
/// X^T formed along the short side. They start at the beginning of `workspace`,
/// `shape.matrix_room()` apart; returns where they end up. `quintics` lie in device memory.
template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, std::int64_t count,
                    Real* workspace, const Quintic* quintics, std::int64_t steps);

}  // namespace fusestep::detail
