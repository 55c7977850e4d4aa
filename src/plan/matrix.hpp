// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "range.hpp"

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

  // In a workspace, each matrix and each square of its short side starts on a cache line.
  [[nodiscard]] std::int64_t matrix_room() const { return round_up(size(), 16); }
  [[nodiscard]] std::int64_t square_room() const {
    return round_up(short_side() * short_side(), 16);
  }

  /// Elements of room for the Newton-Schulz iteration.
  [[nodiscard]] std::int64_t workspace() const { return 2 * matrix_room() + 3 * square_room(); }

  /// Multiplications in one iteration.
  [[nodiscard]] double cost() const {
    const auto side = static_cast<double>(short_side());
    return side * (2 * static_cast<double>(size()) + side * side);
  }
};

}  // namespace fusestep::detail
