// SPDX-License-Identifier: Apache-2.0
#include "formats/planes.hpp"

#include "backend/instruction_sets.hpp"
#include "formats/feeds.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

namespace fusestep::detail {
namespace {

constexpr std::int64_t cache_line = 64;

template <class T>
class PlaneCopy {
  static constexpr std::int64_t size = sizeof(T);

 public:
  PlaneCopy(const Plane& to, const Plane& from, std::int64_t rows, std::int64_t columns)
      : to_(to), from_(from), rows_(rows), columns_(columns) {}

  void run() {
    if (columns_ == 1 || (to_.row_step == 1 && to_.column_step != 1)) swap_axes();
    if (to_.column_step == 1) {
      if (from_.column_step == 1) return in_blocks<false>();
      if (from_.column_step == 0) {
        const bool makes_pairs = columns_ == 2 && to_.row_step == 2 && from_.row_step == 1;
        return makes_pairs ? repeat_twice() : in_blocks<true>();
      }
      if (from_.row_step == 1 && std::min(rows_, columns_) >= tile) return transpose();
      if (columns_ >= 16 && from_.column_step == 2) return pick_every<2>();
      if (columns_ >= 16 && from_.column_step == 3) return pick_every<3>();
      if (columns_ >= 16 && from_.column_step == 4) return pick_every<4>();
    }
    if (columns_ < 8 && rows_ > columns_) swap_axes();
    one_by_one();
  }

 private:
  static constexpr std::int64_t tile = std::min<std::int64_t>(16, cache_line / size);

  static void move(std::byte* to, const std::byte* from) {
    T value;
    std::memcpy(&value, from, size);
    std::memcpy(to, &value, size);
  }

  void swap_axes() {
    std::swap(rows_, columns_);
    for (Plane* plane : {&to_, &from_}) std::swap(plane->row_step, plane->column_step);
  }

  template <class Body>
  void each_row(const Body& body) const {
    std::byte* to = to_.data;
    const std::byte* from = from_.data;
    FUSESTEP_UNROLL_BY(2)
    for (std::int64_t row = 0; row < rows_; ++row)
      body(to + row * to_.row_step * size, from + row * from_.row_step * size);
  }

  /// Moves each row in blocks of a fixed size, of which the last may overlap the one before.
  template <bool fills, std::int64_t bytes = cache_line>
  void in_blocks() const {
    const std::int64_t last = columns_ * size - bytes;
    if constexpr (bytes > size) {
      if (last < 0) return in_blocks<fills, bytes / 2>();
    }
    const auto move_row = [](std::int64_t final, std::byte* to, const std::byte* from) {
      const auto put = [&](std::int64_t at) {
        T block[bytes / size];
        FUSESTEP_UNROLL_BY(64)
        for (std::int64_t i = 0; i < bytes / size; ++i)
          std::memcpy(&block[i], fills ? from : from + at + i * size, size);
        FUSESTEP_UNROLL_BY(64)
        for (std::int64_t i = 0; i < bytes / size; ++i)
          std::memcpy(to + at + i * size, &block[i], size);
      };
      if (bytes < cache_line && final > 0) put(0);
      for (std::int64_t at = 0; bytes == cache_line && at < final; at += bytes) put(at);
      put(final);
    };
    if (last == 0) return each_row([&](auto* to, auto* from) { move_row(0, to, from); });
    each_row([&](auto* to, auto* from) { move_row(last, to, from); });
  }

  /// A real bound or factor serves both parts of a complex number.
  void repeat_twice() const {
    std::byte* __restrict to = to_.data;
    const std::byte* __restrict from = from_.data;
    for (std::int64_t i = 0; i < rows_; ++i) {
      move(to + 2 * i * size, from + i * size);
      move(to + (2 * i + 1) * size, from + i * size);
    }
  }

  template <std::int64_t step>
  void pick_every() const {
    each_row([&](std::byte* __restrict to, const std::byte* __restrict from) {
      for (std::int64_t i = 0; i < columns_; ++i) move(to + i * size, from + i * step * size);
    });
  }

  void one_by_one() const {
    const std::int64_t to_step = to_.column_step * size;
    const std::int64_t from_step = from_.column_step * size;
    each_row([&](std::byte* to, const std::byte* from) {
      FUSESTEP_UNROLL_BY(8)
      for (std::int64_t i = 0; i < columns_; ++i) move(to + i * to_step, from + i * from_step);
    });
  }

  /// Reads and writes each tile's lines whole, since with a step of a power of two they would
  /// evict each other. The last tiles overlap those before them.
  void transpose() const {
    constexpr std::int64_t band = 128;  // rows whose lines stay in the cache until they are full
    for (std::int64_t top = 0; top < rows_; top += band) {
      for (std::int64_t left = 0; left < columns_; left += tile) {
        for (std::int64_t row = top; row < std::min(top + band, rows_); row += tile)
          transpose_tile(std::min(row, rows_ - tile), std::min(left, columns_ - tile));
      }
    }
  }

  void transpose_tile(std::int64_t row, std::int64_t column) const {
    const std::int64_t from_step = from_.column_step * size;
    const std::byte* from = from_.data + row * size + column * from_step;
    alignas(cache_line) T square[2][tile * tile];
    FUSESTEP_UNROLL_BY(16)
    for (std::int64_t k = 0; k < tile; ++k) {
      prefetch<Cache::second_level>(from, (k + tile) * from_step + (tile - 1) * size);
      std::memcpy(&square[0][k * tile], from + k * from_step, tile * size);
    }
    // Each perfect shuffle turns the bits of an element's index by one place.
    constexpr std::int64_t half = tile * tile / 2;
    int present = 0;
    FUSESTEP_UNROLL_BY(4)
    for (std::int64_t turned = 1; turned < tile; turned *= 2, present ^= 1) {
      FUSESTEP_UNROLL_BY(16)
      for (std::int64_t i = 0; i < half; ++i) {
        square[present ^ 1][2 * i] = square[present][i];
        square[present ^ 1][2 * i + 1] = square[present][half + i];
      }
    }
    std::byte* to = to_.data + (row * to_.row_step + column) * size;
    FUSESTEP_UNROLL_BY(16)
    for (std::int64_t k = 0; k < tile; ++k) {
      prefetch<Cache::second_level>(to, (k * to_.row_step + 2 * tile) * size);
      std::memcpy(to + k * to_.row_step * size, &square[present][k * tile], tile * size);
    }
  }

  Plane to_, from_;
  std::int64_t rows_, columns_;
};

struct TwoWords {
  std::uint64_t words[2];
};

template <class T>
void copy_as(const Plane& to, const Plane& from, std::int64_t rows, std::int64_t columns) {
  with_widest_vectors([&] { PlaneCopy<T>(to, from, rows, columns).run(); });
}

}  // namespace

void prefetch_plane(std::int64_t element_bytes, const Plane& plane, std::int64_t rows,
                    std::int64_t columns) {
  const std::int64_t step = plane.column_step * element_bytes;
  const std::int64_t row_step = plane.row_step * element_bytes;
  if (step < 0) return;
  std::int64_t length = (columns - 1) * step + element_bytes;
  if (row_step >= 0 && row_step < length + cache_line) {  // no line lies between the rows
    length += (rows - 1) * row_step;
    rows = 1;
  }
  const std::int64_t pace = std::max(step, cache_line);
  for (std::int64_t row = 0; row < rows; ++row) {
    FUSESTEP_UNROLL_BY(4)
    for (std::int64_t at = 0; at < length; at += pace)
      prefetch<Cache::first_level>(plane.data, row * row_step + at);
  }
}

void copy_plane(std::int64_t element_bytes, const Plane& to, const Plane& from, std::int64_t rows,
                std::int64_t columns) {
  switch (element_bytes) {
    case 1: return copy_as<std::uint8_t>(to, from, rows, columns);
    case 2: return copy_as<std::uint16_t>(to, from, rows, columns);
    case 4: return copy_as<std::uint32_t>(to, from, rows, columns);
    case 8: return copy_as<std::uint64_t>(to, from, rows, columns);
    default: return copy_as<TwoWords>(to, from, rows, columns);
  }
}

}  // namespace fusestep::detail
