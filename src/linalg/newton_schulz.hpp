// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "block_copies.hpp"

#include <cstdint>

namespace fusestep::detail {

/// The iteration X <- (a I + b A + c A A) X, with A = X X^T formed along the short side.
struct Quintic {
  double a, b, c;
};

struct NewtonSchulz {
  // These lie in device memory, so that a graph follows them.
  const Quintic* quintics;  ///< one for each step
  const double* least_norm;

  std::int64_t steps;
  bool is_in_bfloat16;  ///< only for fp32 matrices
};

/// The scratch that `orthogonalise` needs for one matrix.
template <class Real>
std::int64_t newton_schulz_bytes(std::int64_t rows, std::int64_t columns);

/// Divides each matrix by its norm, or by `least_norm` if that is larger, and iterates on it.
template <class Real>
void orthogonalise(const Device& device, const BlocksOf<Real>& matrices, const BlockRun& run,
                   const NewtonSchulz& iteration);

}  // namespace fusestep::detail
