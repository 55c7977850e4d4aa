// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "matrices.hpp"

#include <cstdint>

// Orthonormal bases in which symmetric matrices are nearly diagonal.

namespace fusestep::detail {

/// The new basis of each of some squares, in terms of its present one.
template <class Real>
struct Turn {
  MatrixRun<Real> basis;
  MatrixRun<std::int32_t> order;  ///< for each new vector, the former one that it continues

  Turn(Scratch& scratch, std::int64_t side)
      : basis(scratch.take<Real>(side, side)), order(scratch.take<std::int32_t>(side)) {}
};

enum class Accuracy : std::uint8_t {
  eigenvectors,
  /// The Q of the square's columns, sorted by their diagonal elements.
  one_iteration
};

/// The vectors come in falling order. LAPACK runs on the host, so this waits for a GPU.
template <class Real>
void find_turn(const Device& device, const Turn<Real>& turn, const MatrixRun<Real>& squares,
               Accuracy accuracy);

/// Multiplies each basis by its turn, and expresses its square in the new one. Rounding errors add
/// up in a basis, until `restores` makes it orthonormal again. It uses two runs like `turn.basis`.
template <class Real>
void apply_turn(const Device& device, const Turn<Real>& turn, const MatrixRun<Real>& bases,
                const MatrixRun<Real>& squares, bool restores, const MatrixRun<Real> (&room)[2]);

}  // namespace fusestep::detail
