// SPDX-License-Identifier: Apache-2.0
#include "formats/strides.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace fusestep::detail {
namespace {

/// Calls `body(done, offset, length)` for each run of elements along the fastest axis.
template <class Body>
void for_each_row(const Strides& strides, std::int64_t first, std::int64_t count,
                  const Body& body) {
  RowCursor cursor;
  for (std::int64_t done = 0, length = 0; done < count; done += length) {
    cursor.advance(strides, length, first + done);
    length = std::min(count - done, cursor.left_in_row);
    body(done, cursor.offset, length);
  }
}

template <std::int64_t bytes, bool gathers>
void copy_rows(const Strides& strides, std::byte* origin, std::int64_t first, std::int64_t count,
               std::byte* dense) {
  const auto copy = [](std::byte* packed, std::byte* scattered, std::size_t size) {
    std::memcpy(gathers ? packed : scattered, gathers ? scattered : packed, size);
  };
  const std::int64_t step = strides.axes[0].stride * bytes;
  const auto copy_row = [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
    std::byte* const packed = dense + done * bytes;
    std::byte* const scattered = origin + offset * bytes;
    if (step == bytes && length >= 8) return copy(packed, scattered, length * bytes);
    if (gathers && step == 0) {  // from a copy, so that the loop is vectorised
      std::byte repeated[bytes];
      std::memcpy(repeated, scattered, bytes);
      for (std::int64_t i = 0; i < length; ++i) copy(packed + i * bytes, repeated, bytes);
      return;
    }
    for (std::int64_t i = 0; i < length; ++i) copy(packed + i * bytes, scattered + i * step, bytes);
  };
  for_each_row(strides, first, count, copy_row);
}

template <bool gathers>
void copy_elements(const Strides& strides, void* origin, std::int64_t element_bytes,
                   std::int64_t first, std::int64_t count, void* dense) {
  const auto copy = element_bytes == 8   ? copy_rows<8, gathers>
                    : element_bytes == 4 ? copy_rows<4, gathers>
                    : element_bytes == 2 ? copy_rows<2, gathers>
                                         : copy_rows<1, gathers>;
  copy(strides, static_cast<std::byte*>(origin), first, count, static_cast<std::byte*>(dense));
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

void* gather(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, void* room) {
  if (void* run = as_one_run(strides, origin, element_bytes, first, count)) return run;
  copy_elements<true>(strides, origin, element_bytes, first, count, room);
  return room;
}

void scatter(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, const void* values) {
  if (values == as_one_run(strides, origin, element_bytes, first, count)) return;
  copy_elements<false>(strides, origin, element_bytes, first, count, const_cast<void*>(values));
}

void list_offsets(const Strides& strides, std::int64_t first, std::int64_t count,
                  std::uint32_t* offsets) {
  const std::int64_t stride = strides.axes[0].stride;
  const auto list_row = [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
    for (std::int64_t i = 0; i < length; ++i) {
      offsets[done + i] = static_cast<std::uint32_t>(offset + i * stride);
    }
  };
  for_each_row(strides, first, count, list_row);
}

}  // namespace fusestep::detail
