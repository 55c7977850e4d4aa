// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <algorithm>
#include <cstdint>

namespace fusestep::detail {

/// A tensor seen as a matrix: its first axis against all the others.
struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  bool is_row_major = true;

  [[nodiscard]] std::int64_t size() const { return rows * columns; }
  [[nodiscard]] std::int64_t short_side() const { return std::min(rows, columns); }

  /// Elements of room for a Newton-Schulz iteration: two such matrices and two squares.
  [[nodiscard]] std::int64_t workspace() const {
    return 2 * (size() + short_side() * short_side());
  }

  /// Multiplications in one iteration.
  [[nodiscard]] double cost() const {
    const auto side = static_cast<double>(short_side());
    return side * (2 * static_cast<double>(size()) + side * side);
  }
};

}  // namespace fusestep::detail
