// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../plan/matrix.hpp"
#include "../rules/polynomial.hpp"

namespace fusestep::detail {

/// Runs `steps` iterations of X <- (a I + b A + c A A) X, with A = X X^T formed along the short
/// side. X starts at the beginning of `workspace`; returns where it ends up. `coefficients` are in
/// device memory.
template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, Real* workspace,
                    const Polynomial<Real>* coefficients, std::int64_t steps);

}  // namespace fusestep::detail
