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

/// Calls `body(done, offset, rows, columns)` for rectangles over the two fastest axes.
template <class Body>
void for_each_plane(const Strides& strides, std::int64_t first, std::int64_t count,
                    const Body& body) {
  const Strides::Axis* axes = strides.axes;
  const std::int64_t last = strides.count - 1;
  if (last == 0) return body(0, first * axes[0].stride, 1, count);
  std::int64_t index[max_rank];
  std::int64_t offset = 0;
  for (std::int64_t axis = 0; axis <= last; ++axis) {
    const std::int64_t outer = axis < last ? axes[axis].quotient(first) : 0;
    index[axis] = first - outer * axes[axis].extent;
    offset += index[axis] * axes[axis].stride;
    first = outer;
  }
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t columns = std::min(axes[0].extent - index[0], count - done);
    const std::int64_t rows = columns < axes[0].extent ? 1
                                                       : std::min(axes[0].quotient(count - done),
                                                                  axes[1].extent - index[1]);
    body(done, offset, rows, columns);
    done += rows * columns;
    offset += rows * axes[1].stride - index[0] * axes[0].stride;
    index[0] = 0;
    index[1] += rows;
    for (std::int64_t axis = 1; axis < last && index[axis] == axes[axis].extent; ++axis) {
      offset += axes[axis + 1].stride - index[axis] * axes[axis].stride;
      index[axis] = 0;
      ++index[axis + 1];
    }
  }
}

template <bool gathers>
void copy_elements(const Strides& strides, void* origin, std::int64_t element_bytes,
                   std::int64_t first, std::int64_t count, void* dense) {
  for_each_plane(
      strides, first, count,
      [&](std::int64_t done, std::int64_t offset, std::int64_t rows, std::int64_t columns) {
        const Plane packed{static_cast<std::byte*>(dense) + done * element_bytes, columns, 1};
        const Plane scattered{static_cast<std::byte*>(origin) + offset * element_bytes,
                              strides.axes[1].stride, strides.axes[0].stride};
        copy_plane(element_bytes, gathers ? packed : scattered, gathers ? scattered : packed, rows,
                   columns);
      });
}

/// A kernel's loop cannot follow the strides, so the next strip is asked for here.
void prefetch_elements(const Strides& strides, void* origin, std::int64_t element_bytes,
                       std::int64_t first, std::int64_t count) {
  for_each_plane(
      strides, first, count,
      [&](std::int64_t /*done*/, std::int64_t offset, std::int64_t rows, std::int64_t columns) {
        auto* start =
            static_cast<std::byte*>(const_cast<void*>(beyond(origin, offset * element_bytes)));
        prefetch_plane(element_bytes, {start, strides.axes[1].stride, strides.axes[0].stride}, rows,
                       columns);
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
  int found = 0;
  std::int64_t longest = 0;
  for (int axis = 0; axis < count; ++axis) {
    const std::int64_t length = std::abs(axes[axis].stride);
    if (length != 0 && length <= near && length < longest) found = axis;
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
  constexpr std::int64_t in_cache = std::int64_t{1} << 17U;
  const std::int64_t size = strides.size();
  const bool is_profile = strides.axes[strides.count - 1].stride == 0 ||
                          (strides.axes[0].stride == 0 && strides.axes[0].extent > 2);
  if (!is_crossed && !is_profile && count <= longest_strip && size > in_cache) {
    prefetch_elements(strides, origin, element_bytes, first + count,
                      std::min(count, size - first - count));
  }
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
  for_each_plane(
      strides, first, count,
      [&](std::int64_t done, std::int64_t offset, std::int64_t rows, std::int64_t columns) {
        for (std::int64_t row = 0; row < rows; ++row) {
          const auto start = static_cast<std::uint32_t>(offset + row * strides.axes[1].stride);
          for (std::uint32_t i = 0; i < columns; ++i)
            offsets[done + row * columns + i] = start + i * step;
        }
      });
}

}  // namespace fusestep::detail
