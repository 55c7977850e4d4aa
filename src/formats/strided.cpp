// SPDX-License-Identifier: Apache-2.0
#include "formats/strided.hpp"

#include "formats/planes.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <span>

namespace fusestep::detail {
namespace {

struct CopiedAxis {
  std::int64_t count = 1, to = 0, from = 0;
};

/// Brings the axis with the least step that is not 0 to the front.
void lead_with_fastest(std::span<CopiedAxis> axes, std::int64_t CopiedAxis::* step) {
  const auto length = [&](const CopiedAxis& axis) {
    return axis.*step == 0 ? std::numeric_limits<std::int64_t>::max() : std::abs(axis.*step);
  };
  std::swap(axes.front(), *std::ranges::min_element(axes, {}, length));
}

/// The first two axes are the columns and the rows.
void copy_planes(std::int64_t size, std::byte* to, std::byte* from,
                 std::span<const CopiedAxis> axes) {
  if (axes.size() == 2) {
    return copy_plane(size, {to, axes[1].to, axes[0].to}, {from, axes[1].from, axes[0].from},
                      axes[1].count, axes[0].count);
  }
  const CopiedAxis& outer = axes.back();
  for (std::int64_t i = 0; i < outer.count; ++i) {
    copy_planes(size, to + i * outer.to * size, from + i * outer.from * size,
                axes.first(axes.size() - 1));
  }
}

}  // namespace

void copy_strided(std::int64_t size, const Strided& to, const Strided& from, const PerAxis& count) {
  std::array<CopiedAxis, std::tuple_size_v<PerAxis> + 1> all{};
  std::size_t used = 0;
  for (std::size_t axis = 0; axis < count.size(); ++axis) {
    if (count[axis] > 1) all[used++] = {count[axis], to.strides[axis], from.strides[axis]};
  }
  std::span<CopiedAxis> axes(all.data(), used);
  lead_with_fastest(all, &CopiedAxis::to);
  // The two parts of a complex number travel as one element.
  if (used > 1 && all[0].count == 2 && all[0].to == 1 && all[0].from == 1 &&
      std::ranges::all_of(axes.subspan(1), [](const CopiedAxis& axis) {
        return axis.to % 2 == 0 && axis.from % 2 == 0;
      })) {
    axes = axes.subspan(1);
    for (CopiedAxis& axis : axes) axis = {axis.count, axis.to / 2, axis.from / 2};
    size *= 2;
    lead_with_fastest(axes, &CopiedAxis::to);
  }
  axes = {axes.data(), std::max<std::size_t>(axes.size(), 2)};
  lead_with_fastest(axes.subspan(1), &CopiedAxis::from);
  copy_planes(size, to.data, from.data, axes);
}

}  // namespace fusestep::detail
