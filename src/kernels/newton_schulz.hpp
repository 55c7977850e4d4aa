// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../plan/matrix.hpp"

#include <fusestep/rules.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Runs `steps` iterations of X <- (a I + b A + c A A) X on each of `count` matrices, with A = X
/// X^T formed along the short side. They start at the beginning of `workspace`,
/// `shape.matrix_room()` apart; returns where they end up. `settings`, in device memory, give the
/// coefficients.
template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, std::int64_t count,
                    Real* workspace, const Muon* settings, std::int64_t steps);

}  // namespace fusestep::detail
