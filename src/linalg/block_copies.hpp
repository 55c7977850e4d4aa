// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "blocks.hpp"
#include "matrices.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

// Between the blocks of a dense array and the matrices of a workspace.

namespace fusestep::detail {

/// A run of blocks within an array that starts at element `first_element` of the grid.
template <class Real>
struct BlocksOf {
  Real* array;
  std::int64_t first_element;
  std::int64_t first_block;
  BlockGrid grid;

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real* column(std::int64_t block,
                                                         std::int64_t index) const {
    return array + (grid.start_of(first_block + block, index) - first_element);
  }
};

/// Stands for a factor of 1 on each block.
struct Unscaled {
  KOKKOS_FORCEINLINE_FUNCTION float operator()(std::int64_t /*block*/) const { return 1; }
};

template <class Number, class Real, class Scale>
struct GatherBlocks {
  static constexpr const char* label = "FuseStep::linalg::gather";
  MatrixRun<Number> target;
  BlocksOf<Real> source;
  Scale scale;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    Number* to = target.column(part.matrix, part.column);
    const Real* from = source.column(part.matrix, part.column);
    const auto factor = scale(part.matrix);
    part.each(source.grid.row_stride, [&](std::int64_t row, std::int64_t at) {
      to[row] = Number(Real(from[at] * factor));
    });
  }
};

/// `scale(block)` is a factor on that block.
template <class Number, class Real, class Scale>
void gather_blocks(const Device& device, const MatrixRun<Number>& target,
                   const BlocksOf<Real>& source, const Scale& scale) {
  launch_over(device, target, GatherBlocks<Number, Real, Scale>{target, source, scale});
}

template <class Real, class Number>
struct ScatterBlocks {
  static constexpr const char* label = "FuseStep::linalg::scatter";
  BlocksOf<Real> target;
  MatrixRun<Number> source;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    Real* to = target.column(part.matrix, part.column);
    const Number* from = source.column(part.matrix, part.column);
    part.each(target.grid.row_stride,
              [&](std::int64_t row, std::int64_t at) { to[at] = from[row]; });
  }
};

template <class Real, class Number>
void scatter_blocks(const Device& device, const BlocksOf<Real>& target,
                    const MatrixRun<Number>& source) {
  launch_over(device, source, ScatterBlocks<Real, Number>{target, source});
}

/// Folds each column of each block into one of `totals`, which are rows. `Fold::add(total, x)`
/// takes in an element, and `Fold::join(total, other)` another total.
template <class Real, class Fold>
struct FoldColumns {
  static constexpr const char* label = "FuseStep::linalg::measure";
  static constexpr int lanes = 16;
  MatrixRun<double> totals;
  BlocksOf<Real> source;
  std::int64_t rows;

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    const Real* values = source.column(part.matrix, part.column);
    const std::int64_t stride = source.grid.row_stride;
    double partial[lanes] = {};
    std::int64_t row = 0;
    for (; stride == 1 && row + lanes <= rows; row += lanes) {
      FUSESTEP_VECTORISE_SHORT
      for (int k = 0; k < lanes; ++k) partial[k] = Fold::add(partial[k], values[row + k]);
    }
    double total = 0;
    for (; row < rows; ++row) total = Fold::add(total, values[row * stride]);
    for (const double each : partial) total = Fold::join(total, each);
    *totals.column(part.matrix, part.column) = total;
  }
};

template <class Fold, class Finish>
struct FinishFoldKernel {
  static constexpr const char* label = "FuseStep::linalg::finish_measure";
  MatrixRun<double> totals;
  Finish finish;

  KOKKOS_FUNCTION void operator()(std::int64_t block) const {
    double total = 0;
    for (std::int64_t column = 0; column < totals.columns; ++column)
      total = Fold::join(total, *totals.column(block, column));
    finish(block, total);
  }
};

/// Calls `finish(block, total)` on the device. `totals` is room for a row of each block.
template <class Fold, class Real, class Finish>
void fold_blocks(const Device& device, const BlocksOf<Real>& blocks, std::int64_t rows,
                 const MatrixRun<double>& totals, const Finish& finish) {
  launch_over(device, totals, FoldColumns<Real, Fold>{totals, blocks, rows}, rows);
  launch_each(device, totals.count, FinishFoldKernel<Fold, Finish>{totals, finish});
}

struct SumOfSquares {
  KOKKOS_FORCEINLINE_FUNCTION static double add(double total, double x) { return total + x * x; }
  KOKKOS_FORCEINLINE_FUNCTION static double join(double total, double other) {
    return total + other;
  }
};

/// It passes over NaN.
struct LargestMagnitude {
  KOKKOS_FORCEINLINE_FUNCTION static double add(double total, double x) {
    return join(total, Kokkos::fabs(x));
  }
  KOKKOS_FORCEINLINE_FUNCTION static double join(double total, double other) {
    return other > total ? other : total;
  }
};

}  // namespace fusestep::detail
