// SPDX-License-Identifier: Apache-2.0
#include "formats/strided.hpp"

#include <algorithm>
#include <cstring>
#include <span>

namespace fusestep::detail {
namespace {

/// Halves the array recursively: first into planes spanned by the fastest axes of the source and
/// the target, then into tiles that fit in cache.
template <std::int64_t Size>
void copy_in_tiles(Strided to, Strided from, PerAxis count) {
  constexpr std::int64_t edge = 32;
  std::array<std::size_t, std::tuple_size_v<PerAxis>> long_axes{};
  std::size_t axes = 0;
  for (std::size_t axis = 0; axis < count.size(); ++axis) {
    count[axis] = std::max<std::int64_t>(count[axis], 1);
    if (count[axis] > 1) long_axes[axes++] = axis;
  }
  const auto candidates = std::span(long_axes).first(std::max<std::size_t>(axes, 1));
  const std::size_t cut = std::ranges::max(candidates, {}, [&](std::size_t axis) {
    return axes > 2 ? std::min(to.strides[axis], from.strides[axis]) : count[axis];
  });
  if (axes > 2 || (axes == 2 && count[cut] > edge)) {
    const std::int64_t total = count[cut];
    count[cut] = total / 2;
    copy_in_tiles<Size>(to, from, count);
    to.data += count[cut] * to.strides[cut] * Size;
    from.data += count[cut] * from.strides[cut] * Size;
    count[cut] = total - count[cut];
    copy_in_tiles<Size>(to, from, count);
    return;
  }
  const std::size_t outer = long_axes[0];
  const std::size_t inner = axes == 2 ? long_axes[1] : outer;
  const std::int64_t rows = axes == 2 ? count[outer] : 1;
  const std::int64_t columns = count[inner];
  const std::int64_t to_step = to.strides[inner] * Size;
  const std::int64_t from_step = from.strides[inner] * Size;
  for (std::int64_t i = 0; i < rows; ++i) {
    std::byte* const to_row = to.data + i * to.strides[outer] * Size;
    const std::byte* const from_row = from.data + i * from.strides[outer] * Size;
    for (std::int64_t j = 0; j < columns; ++j) {
      std::memcpy(to_row + j * to_step, from_row + j * from_step, Size);
    }
  }
}

}  // namespace

void copy_strided(std::int64_t size, const Strided& to, const Strided& from, const PerAxis& count) {
  switch (size) {
    case 1: return copy_in_tiles<1>(to, from, count);
    case 2: return copy_in_tiles<2>(to, from, count);
    case 4: return copy_in_tiles<4>(to, from, count);
    default: return copy_in_tiles<8>(to, from, count);
  }
}

}  // namespace fusestep::detail
