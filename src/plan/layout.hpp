// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace fusestep::detail {

/// The extents of a contiguous array and the order of its axes in memory.
struct Layout {
  std::vector<std::int64_t> extents;
  std::array<std::uint8_t, max_rank> order{};  ///< axes, from the slowest to the fastest

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::array<std::int64_t, max_rank> strides() const;
  /// Whether an array of these extents and `other` strides has its elements in the same order.
  [[nodiscard]] bool is_ordered_as(const std::array<std::int64_t, max_rank>& other) const;
};

/// "(3, 4)"
std::string to_text(const std::vector<std::int64_t>& extents);
/// "strides (4, 1)"
std::string order_text(const Layout& layout);

}  // namespace fusestep::detail
