// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// The extents of a contiguous array and the order of its axes in memory.
struct Shape {
  std::vector<std::int64_t> extents;
  std::array<std::uint8_t, max_rank> order{};  ///< axes, from the slowest to the fastest

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::array<std::int64_t, max_rank> strides() const;
  /// Whether an array of these extents and `other` strides has its elements in the same order.
  [[nodiscard]] bool is_ordered_as(const std::array<std::int64_t, max_rank>& other) const;
};

/// Throws, naming `what`, unless the View is given and contiguous.
Shape shape_of(const ViewRecord& view, std::string_view what);

/// Whether the View has this shape and element order.
bool has_shape(const ViewRecord& view, const Shape& shape);

/// "(3, 4)"
std::string to_text(const std::vector<std::int64_t>& extents);
/// "strides (4, 1)"
std::string order_text(const Shape& shape);
std::string to_text(DataType type);
/// The name in double quotes.
std::string quote(std::string_view name);

}  // namespace fusestep::detail
