// SPDX-License-Identifier: Apache-2.0
#include "formats/strides.hpp"

#include "formats/feeds.hpp"
#include "formats/panels.hpp"
#include "formats/planes.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <span>

namespace fusestep::detail {
namespace {

/// Some rows of elements along the fastest axis.
struct Rows {
  std::int64_t done;    ///< the elements of the range that come before the first
  std::int64_t pitch;   ///< from one row to the next, in the range
  std::int64_t offset;  ///< of the first element in the array
  std::int64_t step;    ///< from one row to the next, in the array
  std::int64_t count;
  std::int64_t length;
};

/// Calls `body(rows)` for rectangles that cover the `count` elements from `first` on.
template <class Body>
void for_each_plane(const Strides& strides, std::int64_t first, std::int64_t count,
                    const Body& body) {
  const Strides::Axis* axes = strides.axes;
  const std::int64_t last = strides.count - 1;
  if (last == 0) return body(Rows{0, count, first * axes[0].stride, 0, 1, count});
  std::int64_t index[max_rank] = {};
  std::int64_t offset = 0;
  for (std::int64_t axis = 0; axis <= last; ++axis) {
    const std::int64_t outer = axis < last ? axes[axis].quotient(first) : 0;
    index[axis] = first - outer * axes[axis].extent;
    offset += index[axis] * axes[axis].stride;
    first = outer;
  }
  const auto advance = [&](std::int64_t axis, std::int64_t steps) {
    index[axis] += steps;
    offset += steps * axes[axis].stride;
    for (; axis < last && index[axis] == axes[axis].extent; ++axis) {
      offset += axes[axis + 1].stride - index[axis] * axes[axis].stride;
      index[axis] = 0;
      ++index[axis + 1];
    }
  };
  const std::int64_t length = axes[0].extent;
  const std::int64_t block = length * axes[1].extent;
  // Tiny blocks, such as a 3 by 3 tensor in each cell, go one row of all blocks at a time.
  const bool has_tiny_blocks = last > 1 && block <= 64 && axes[2].extent > axes[1].extent;
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t left = count - done;
    if (index[0] != 0 || left < length) {
      const std::int64_t part = std::min(length - index[0], left);
      body(Rows{done, part, offset, 0, 1, part});
      done += part;
      advance(0, part);
    } else if (has_tiny_blocks && index[1] == 0 && left >= block) {
      const std::int64_t blocks = std::min(left / block, axes[2].extent - index[2]);
      for (std::int64_t row = 0; row < axes[1].extent; ++row) {
        body(Rows{done + row * length, block, offset + row * axes[1].stride, axes[2].stride, blocks,
                  length});
      }
      done += blocks * block;
      advance(2, blocks);
    } else {
      const std::int64_t rows = std::min(axes[0].quotient(left), axes[1].extent - index[1]);
      body(Rows{done, length, offset, axes[1].stride, rows, length});
      done += rows * length;
      advance(1, rows);
    }
  }
}

Plane plane_of(const Rows& rows, const Strides& strides, void* origin, std::int64_t element_bytes) {
  return {static_cast<std::byte*>(origin) + rows.offset * element_bytes, rows.step,
          strides.axes[0].stride};
}

template <bool gathers>
void copy_elements(const Strides& strides, void* origin, std::int64_t element_bytes,
                   std::int64_t first, std::int64_t count, void* dense) {
  for_each_plane(strides, first, count, [&](const Rows& rows) {
    const Plane packed{static_cast<std::byte*>(dense) + rows.done * element_bytes, rows.pitch, 1};
    const Plane scattered = plane_of(rows, strides, origin, element_bytes);
    copy_plane(element_bytes, gathers ? packed : scattered, gathers ? scattered : packed,
               rows.count, rows.length);
  });
}

/// A kernel's loop cannot follow the strides, so the strip after this one is asked for here.
void prefetch_next(const Strides& strides, void* origin, std::int64_t element_bytes,
                   std::int64_t first, std::int64_t count) {
  constexpr std::int64_t in_cache = std::int64_t{1} << 17U;
  const std::int64_t size = strides.size();
  const bool is_profile = strides.axes[strides.count - 1].stride == 0 ||
                          (strides.axes[0].stride == 0 && strides.axes[0].extent > 2);
  if (is_profile || count > longest_strip || size <= in_cache) return;
  for_each_plane(strides, first + count, std::min(count, size - first - count),
                 [&](const Rows& rows) {
                   if (rows.length == 0) return;
                   prefetch_plane(element_bytes, plane_of(rows, strides, origin, element_bytes),
                                  rows.count, rows.length);
                 });
}

/// Returns the address of the `count` elements from `first` on if they are contiguous, or else
/// null.
void* as_one_run(const Strides& strides, void* origin, std::int64_t element_bytes,
                 std::int64_t first, std::int64_t count) {
  const Strides::Axis& inner = strides.axes[0];
  if (inner.stride != 1 || first + count > (inner.quotient(first) + 1) * inner.extent)
    return nullptr;
  return static_cast<std::byte*>(origin) + strides.offset_of(first) * element_bytes;
}

}  // namespace

void Strides::append(std::int64_t extent, std::int64_t stride) {
  if (extent == 1) return;
  Axis* axis = &axes[count - 1];
  if (axis->extent == 1) {
    *axis = {extent, stride};
  } else if (stride == axis->extent * axis->stride) {
    axis->extent *= extent;
  } else {
    axis = &axes[count++];
    *axis = {extent, stride};
  }
  axis->reciprocal = 1 / static_cast<double>(axis->extent);
}

std::int64_t Strides::size() const {
  std::int64_t product = 1;
  for (const Axis& axis : std::span(axes).first(count)) product *= axis.extent;
  return product;
}

int Strides::crossed_axis() const {
  constexpr std::int64_t near = 8;
  constexpr std::int64_t small_block = 256;  // its lines stay in the cache without a panel
  int found = 0;
  std::int64_t block = 1;
  std::int64_t longest = 0;
  for (int axis = 0; axis < count; ++axis) {
    const std::int64_t length = std::abs(axes[axis].stride);
    block *= axes[axis].extent;
    if (length != 0 && length <= near && length < longest && block > small_block) found = axis;
    longest = std::max(longest, length);
  }
  return found;
}

Strides Strides::in_memory_order() const {
  Strides all = *this;
  const std::span sorted = std::span(all.axes).first(count);
  std::ranges::sort(sorted, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  Strides merged;
  for (const Axis& axis : sorted) merged.append(axis.extent, axis.stride);
  return merged;
}

void* gather(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, void* room) {
  if (void* run = as_one_run(strides, origin, element_bytes, first, count)) return run;
  const bool is_crossed = strides.crossed_axis() != 0;
  if (is_crossed && gather_from_panels(strides, origin, element_bytes, first, count, room))
    return room;
  copy_elements<true>(strides, origin, element_bytes, first, count, room);
  if (!is_crossed) prefetch_next(strides, origin, element_bytes, first, count);
  return room;
}

void scatter(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, const void* values) {
  if (strides.crossed_axis() != 0)
    update_panel(strides, origin, element_bytes, first, count, values);
  if (values == as_one_run(strides, origin, element_bytes, first, count)) return;
  copy_elements<false>(strides, origin, element_bytes, first, count, const_cast<void*>(values));
}

void list_offsets(const Strides& strides, std::int64_t first, std::int64_t count,
                  std::uint32_t* offsets) {
  const auto step = static_cast<std::uint32_t>(strides.axes[0].stride);
  for_each_plane(strides, first, count, [&](const Rows& rows) {
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const auto start = static_cast<std::uint32_t>(rows.offset + row * rows.step);
      for (std::uint32_t i = 0; i < rows.length; ++i)
        offsets[rows.done + row * rows.pitch + i] = start + i * step;
    }
  });
}

}  // namespace fusestep::detail
