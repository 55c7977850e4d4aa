// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "plan/matrix.hpp"

#include <fusestep/rules.hpp>

namespace fusestep::detail {

/// Runs `steps` iterations of X <- (a I + b A + c A A) X, with A = X X^T formed along the short
/// side. X starts at the beginning of `workspace`; returns where it ends up. `settings`, in device
/// memory, has the coefficients.
template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, Real* workspace,
                    const SettingsBytes* settings, std::int64_t steps);

}  // namespace fusestep::detail
