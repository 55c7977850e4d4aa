// SPDX-License-Identifier: Apache-2.0
#include "plan/layout.hpp"

#include <functional>
#include <numeric>

namespace fusestep::detail {

std::int64_t Layout::size() const {
  return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies<>());
}

std::array<std::int64_t, max_rank> Layout::strides() const {
  std::array<std::int64_t, max_rank> result{};
  std::int64_t stride = 1;
  for (std::size_t place = extents.size(); place-- > 0;) {
    result[order[place]] = stride;
    stride *= extents[order[place]];
  }
  return result;
}

bool Layout::is_ordered_as(const std::array<std::int64_t, max_rank>& other) const {
  if (size() == 0) return true;
  const auto own = strides();
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] > 1 && own[axis] != other[axis]) return false;
  }
  return true;
}

std::string to_text(const std::vector<std::int64_t>& extents) {
  std::string text = "(";
  for (const std::int64_t extent : extents) {
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(extent));
  }
  return text + ")";
}

std::string shape_text(std::vector<std::int64_t> extents, bool is_complex) {
  if (!is_complex) return to_text(extents);
  extents.pop_back();
  return to_text(extents) + " complex";
}

std::string order_text(const Layout& layout) {
  const auto all = layout.strides();
  std::vector<std::int64_t> strides(all.begin(), all.begin() + std::ssize(layout.extents));
  // An axis of one element has no stride to speak of, and layouts disagree about it.
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (layout.extents[axis] == 1 || layout.size() == 0) strides[axis] = 1;
  }
  return "strides " + to_text(strides);
}

}  // namespace fusestep::detail
