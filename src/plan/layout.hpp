// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace fusestep::detail {

/// An array's extents and the order of its axes in memory. Its elements are numbered in that order,
/// and `strides` are those of a dense copy.
struct Layout {
  std::vector<std::int64_t> extents;
  std::array<std::uint8_t, max_rank> order{};  ///< axes, from the slowest to the fastest
  bool is_complex = false;                     ///< the last axis holds real and imaginary parts

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::array<std::int64_t, max_rank> strides() const;
  /// Whether an array of these extents and `other` strides has its elements in the same order.
  [[nodiscard]] bool is_ordered_as(const std::array<std::int64_t, max_rank>& other) const;
};

/// "(3, 4)"
std::string to_text(const std::vector<std::int64_t>& extents);
/// Formats a shape as the caller sees it. A complex array loses its last axis: "(3, 4) complex".
std::string shape_text(std::vector<std::int64_t> extents, bool is_complex);
/// "strides (4, 1)"
std::string order_text(const Layout& layout);

}  // namespace fusestep::detail
