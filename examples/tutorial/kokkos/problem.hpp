// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

using Vector = Kokkos::View<double*>;

/// The number of coefficients in the cosine series that the tutorial fits to a curve.
inline constexpr int terms = 16;

/// Fills `dw` with the gradient of the mean squared error, over this rank's share of the samples.
void compute_gradient(const Vector& w, const Vector& dw, int rank = 0, int ranks = 1);

/// At every tenth step, prints the mean squared error over all samples.
void print_loss(long step, const Vector& w);
