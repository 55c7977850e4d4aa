// SPDX-License-Identifier: Apache-2.0
#include "step/shape.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

namespace fusestep::detail {
namespace {

std::vector<std::int64_t> first_of(const std::array<std::int64_t, max_rank>& values,
                                   std::size_t count) {
  return {values.begin(), values.begin() + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace

std::int64_t Shape::size() const {
  return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies<>());
}

std::array<std::int64_t, max_rank> Shape::strides() const {
  std::array<std::int64_t, max_rank> result{};
  std::int64_t stride = 1;
  for (std::size_t place = extents.size(); place-- > 0;) {
    result[order[place]] = stride;
    stride *= extents[order[place]];
  }
  return result;
}

bool Shape::is_ordered_as(const std::array<std::int64_t, max_rank>& other) const {
  if (size() == 0) return true;
  const auto own = strides();
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] > 1 && own[axis] != other[axis]) return false;
  }
  return true;
}

Shape shape_of(const ViewRecord& view, std::string_view what) {
  if (!view.given) throw Error(std::string(what) + " is missing, expected a View");
  Shape shape{.extents = first_of(view.extents, static_cast<std::size_t>(view.rank))};
  std::iota(shape.order.begin(), shape.order.end(), std::uint8_t{0});
  std::stable_sort(shape.order.begin(), shape.order.begin() + view.rank, [&](int a, int b) {
    return std::tie(view.strides[a], view.extents[a]) > std::tie(view.strides[b], view.extents[b]);
  });
  if (!shape.is_ordered_as(view.strides)) {
    throw Error(std::string(what) + " is not contiguous: it has shape " + to_text(shape.extents) +
                " and strides " + to_text(first_of(view.strides, shape.extents.size())) +
                ", expected " + order_text(shape));
  }
  if (view.data == nullptr && shape.size() > 0) {
    throw Error(std::string(what) + " has no memory, expected an allocated View");
  }
  return shape;
}

bool has_shape(const ViewRecord& view, const Shape& shape) {
  return std::equal(shape.extents.begin(), shape.extents.end(), view.extents.begin(),
                    view.extents.begin() + view.rank) &&
         shape.is_ordered_as(view.strides) && (view.data != nullptr || shape.size() == 0);
}

std::string to_text(const std::vector<std::int64_t>& extents) {
  std::string text = "(";
  for (const std::int64_t extent : extents) {
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(extent));
  }
  return text + ")";
}

std::string order_text(const Shape& shape) {
  auto strides = first_of(shape.strides(), shape.extents.size());
  // An axis of one element has no stride to speak of, and layouts disagree about it.
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (shape.extents[axis] == 1 || shape.size() == 0) strides[axis] = 1;
  }
  return "strides " + to_text(strides);
}

std::string to_text(DataType type) {
  constexpr std::array names{"fp32",  "fp64",   "fp16",  "bf16",   "int8",  "uint8",
                             "int16", "uint16", "int32", "uint32", "int64", "uint64"};
  return names.at(static_cast<std::size_t>(type));
}

std::string quote(std::string_view name) { return std::string(1, '"').append(name) + '"'; }

}  // namespace fusestep::detail
