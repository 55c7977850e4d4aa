// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/launch.hpp"
#include "../formats/numbers.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <utility>

// Batches of like matrices, and the loop over their elements.

namespace fusestep::detail {

/// Column-major matrices of one shape.
template <class Number>
struct MatrixRun {
  Number* data;
  std::int64_t count, rows, columns;
  std::int64_t stride;  ///< between columns
  std::int64_t room;    ///< between matrices

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Number* column(std::int64_t matrix,
                                                           std::int64_t index) const {
    return data + matrix * room + index * stride;
  }
};

/// Hands out a workspace, so that each matrix starts on a cache line. Without memory it only
/// counts.
class Scratch {
 public:
  explicit Scratch(std::int64_t count, std::byte* memory = nullptr)
      : count_(count), memory_(memory) {}

  template <class Number>
  MatrixRun<Number> take(std::int64_t rows, std::int64_t columns = 1) {
    constexpr std::int64_t size = sizeof(Number);
    static_assert(64 % size == 0);
    const std::int64_t bytes = round_up(rows * columns * size, 64);
    const std::int64_t start = std::exchange(taken_, taken_ + count_ * bytes);
    auto* data = reinterpret_cast<Number*>(memory_ != nullptr ? memory_ + start : nullptr);
    return {data, count_, rows, columns, rows, bytes / size};
  }

  [[nodiscard]] std::int64_t bytes() const { return taken_; }

 private:
  std::int64_t count_;
  std::byte* memory_;
  std::int64_t taken_ = 0;
};

/// A run of elements within one column.
struct ColumnPart {
  std::int64_t matrix, column;
  Range rows;

  /// Calls `body(row, row * stride)` for each of its rows. The calls must be independent.
  template <class Body>
  FUSESTEP_FLAT_FUNCTION void each(std::int64_t stride, const Body& body) const {
    if (stride == 1) return each([&](std::int64_t row) { body(row, row); });
    for (std::int64_t row = rows.begin; row < rows.end; ++row) body(row, row * stride);
  }

  template <class Body>
  FUSESTEP_FLAT_FUNCTION void each(const Body& body) const {
    const std::int64_t begin = rows.begin, end = rows.end;
    FUSESTEP_VECTORISE
    for (std::int64_t row = begin; row < end; ++row) body(row);
  }
};

template <class Body>
struct ColumnsKernel {
  static constexpr const char* label = Body::label;
  Body body;
  std::int64_t rows, columns;
  std::int64_t columns_per_item;  ///< on a CPU

  /// A GPU's thread takes one element.
  KOKKOS_FORCEINLINE_FUNCTION void operator()(std::int64_t index) const {
    const std::int64_t column = index / rows, row = index - column * rows;
    body(ColumnPart{column / columns, column % columns, {row, row + 1}});
  }

  template <class Walk>
  FUSESTEP_FLAT_FUNCTION void operator()(const Walk& /*walk*/, std::int64_t item) const {
    const std::int64_t items = (columns + columns_per_item - 1) / columns_per_item;
    const std::int64_t matrix = item / items, first = item % items * columns_per_item;
    for (std::int64_t column = first; column < Kokkos::min(first + columns_per_item, columns);
         ++column) {
      body(ColumnPart{matrix, column, {0, rows}});
    }
  }
};

/// Calls `body(ColumnPart)` on parts that together cover matrices of this shape. Each
/// element stands for `work` numbers that it reads.
template <class Number, class Body>
void launch_over(const Device& device, const MatrixRun<Number>& shape, const Body& body,
                 std::int64_t work = 1) {
  using Kernel = ColumnsKernel<Body>;
  const Kernel kernel{body, shape.rows, shape.columns, divide_up(16384, shape.rows * work)};
  Launch launch = launch_of(kernel, shape.count * divide_up(shape.columns, kernel.columns_per_item),
                            walk_with<Kernel>(device.tuning().instruction_set));
  if constexpr (backend::has_device) {
    if (!device.is_host()) {
      launch.items = shape.count * shape.columns * shape.rows;
      launch.enqueue = &enqueue_each<Kernel>;
    }
  }
  submit(device, launch);
}

/// Sets `result` to `of_first` F + `of_second` S + `of_identity` I. It may be F or S itself.
template <class Result, class First, class Second, class Factors>
struct CombineSquares {
  static constexpr const char* label = "FuseStep::linalg::combine";
  MatrixRun<Result> result;
  MatrixRun<First> first;
  MatrixRun<Second> second;
  Factors factors;  ///< gives the three numbers for a matrix

  FUSESTEP_FLAT_FUNCTION void operator()(const ColumnPart& part) const {
    const auto numbers = factors(part.matrix);
    Result* target = result.column(part.matrix, part.column);
    const First* f = first.column(part.matrix, part.column);
    const Second* s = second.column(part.matrix, part.column);
    const std::int64_t diagonal = part.column;
    part.each([&](std::int64_t row) {
      const First sum = numbers.of_first * f[row] + numbers.of_second * s[row] +
                        (row == diagonal ? numbers.of_identity : 0);
      target[row] = Result(kept_in_state(sum, true));
    });
  }
};

template <class Real>
struct Combination {
  Real of_first, of_second, of_identity;
};

/// `factors(matrix)` returns a Combination.
template <class Result, class First, class Second, class Factors>
void combine(const Device& device, const MatrixRun<Result>& result, const MatrixRun<First>& first,
             const MatrixRun<Second>& second, const Factors& factors) {
  launch_over(device, result,
              CombineSquares<Result, First, Second, Factors>{result, first, second, factors});
}

}  // namespace fusestep::detail
