// SPDX-License-Identifier: Apache-2.0
#include "linalg/newton_schulz.hpp"

#include "linalg/products.hpp"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace fusestep::detail {
namespace {

/// The matrices of an iteration whose products take `Number`.
template <class Real, class Number>
struct IterationRoom {
  MatrixRun<Number> x, next, gram, first, second;
  MatrixRun<Real> wide;  ///< a square before it is rounded to bf16
  MatrixRun<double> column_sums, scales;

  IterationRoom(Scratch& scratch, std::int64_t rows, std::int64_t columns, std::int64_t side)
      : x(scratch.take<Number>(rows, columns)),
        next(scratch.take<Number>(rows, columns)),
        gram(scratch.take<Number>(side, side)),
        first(scratch.take<Number>(side, side)),
        second(scratch.take<Number>(side, side)),
        wide(scratch.take<Real>(side, std::is_same_v<Real, Number> ? 0 : side)),
        column_sums(scratch.take<double>(1, columns)),
        scales(scratch.take<double>(1)) {}
};

/// Brings the singular values to at most 1, where the iteration converges.
struct Normaliser {
  MatrixRun<double> scales;
  const double* least_norm;

  KOKKOS_FUNCTION void operator()(std::int64_t matrix, double squares) const {
    // An infinite norm gives NaN, or the matrix would silently stand still.
    *scales.column(matrix, 0) = 1 / Kokkos::fmax(Kokkos::sqrt(squares), *least_norm) + 0 * squares;
  }
  KOKKOS_FORCEINLINE_FUNCTION double operator()(std::int64_t matrix) const {
    return *scales.column(matrix, 0);
  }
};

template <class Real>
struct QuinticFactors {
  const Quintic* quintic;

  KOKKOS_FORCEINLINE_FUNCTION Combination<Real> operator()(std::int64_t /*matrix*/) const {
    return {Real(quintic->c), Real(quintic->b), Real(quintic->a)};
  }
};

template <class Real, class Number>
void iterate(const Device& device, const BlocksOf<Real>& matrices, const BlockRun& run,
             const NewtonSchulz& iteration) {
  constexpr bool is_narrow = !std::is_same_v<Real, Number>;
  const std::int64_t side = std::min(run.rows, run.columns);
  Scratch scratch(run.count, run.scratch);
  IterationRoom<Real, Number> room(scratch, run.rows, run.columns, side);
  const Normaliser normaliser{room.scales, iteration.least_norm};
  fold_blocks<SumOfSquares>(device, matrices, run.rows, room.column_sums, normaliser);
  gather_blocks(device, room.x, matrices, normaliser);

  // All squares here are symmetric and commute, so their products are symmetric too.
  const auto multiply_squares = [&](const auto& result, const MatrixRun<Number>& left,
                                    const MatrixRun<Number>& right) {
    multiply(device, result, left, right, Symmetry::symmetric);
  };
  const auto find_factor = [&](const MatrixRun<Number>& factor, std::int64_t step) {
    const auto in = [&](const MatrixRun<Real>& square) {
      multiply_squares(square, room.gram, room.gram);
      combine(device, factor, square, room.gram, QuinticFactors<Real>{iteration.quintics + step});
    };
    if constexpr (is_narrow) {
      in(room.wide);
    } else {
      in(factor);
    }
  };
  // For an oblong matrix, a second iteration is done on the small Gram matrix alone. A third would
  // lose accuracy, since rounding errors in A grow as the square of those in X. In bf16 even the
  // second needs a long side, over which they average out.
  const bool takes_two =
      4 * std::max(run.rows, run.columns) >= 5 * side && (!is_narrow || side >= 128);
  const bool is_wide = run.rows <= run.columns;
  for (std::int64_t step = 0; step < iteration.steps;) {
    multiply(device, room.gram, Factor<Number>{room.x, !is_wide}, Factor<Number>{room.x, is_wide},
             Symmetry::symmetric);
    find_factor(room.first, step++);
    MatrixRun<Number> factor = room.first;
    if (takes_two && step < iteration.steps) {
      multiply_squares(room.second, room.gram, room.first);
      multiply_squares(room.gram, room.first, room.second);
      find_factor(room.second, step++);
      multiply_squares(room.gram, room.second, room.first);
      factor = room.gram;
    }
    multiply(device, room.next, is_wide ? factor : room.x, is_wide ? room.x : factor);
    std::swap(room.x, room.next);
  }
  scatter_blocks(device, matrices, room.x);
}

template <class Real, class Number>
std::int64_t bytes_for(std::int64_t rows, std::int64_t columns) {
  Scratch scratch(1);
  [[maybe_unused]] const IterationRoom<Real, Number> room(scratch, rows, columns,
                                                          std::min(rows, columns));
  return scratch.bytes();
}

}  // namespace

template <class Real>
std::int64_t newton_schulz_bytes(std::int64_t rows, std::int64_t columns) {
  return std::max(bytes_for<Real, Real>(rows, columns), bytes_for<float, BFloat16>(rows, columns));
}

template <class Real>
void orthogonalise(const Device& device, const BlocksOf<Real>& matrices, const BlockRun& run,
                   const NewtonSchulz& iteration) {
  if constexpr (std::is_same_v<Real, float>) {
    if (iteration.is_in_bfloat16) return iterate<float, BFloat16>(device, matrices, run, iteration);
  }
  iterate<Real, Real>(device, matrices, run, iteration);
}

template std::int64_t newton_schulz_bytes<float>(std::int64_t, std::int64_t);
template std::int64_t newton_schulz_bytes<double>(std::int64_t, std::int64_t);
template void orthogonalise(const Device&, const BlocksOf<float>&, const BlockRun&,
                            const NewtonSchulz&);
template void orthogonalise(const Device&, const BlocksOf<double>&, const BlockRun&,
                            const NewtonSchulz&);

}  // namespace fusestep::detail
