// SPDX-License-Identifier: Apache-2.0
#include "hdf5/slice.hpp"

#include "formats/strided.hpp"
#include "hdf5/checksum.hpp"
#include "hdf5/io_tuning.hpp"

#include <algorithm>
#include <numeric>

namespace fusestep::detail::hdf5 {
namespace {

/// Small enough to be checksummed from cache, large enough for a parallel file system.
constexpr std::int64_t tile_bytes = std::int64_t{4} << 20;
/// A transposed tile needs long ranges both in memory and in the file.
constexpr std::int64_t transposed_tile_bytes = std::int64_t{16} << 20;

/// How a dense array lies in memory or in the file.
struct BoxLayout {
  std::size_t axes = 0;
  Extents extents{};
  std::array<std::size_t, max_axes> order{};  // the slowest axis first
  Extents strides{};

  BoxLayout(const Box& box, const std::vector<int>& axis_order)
      : axes(box.axes), extents(box.count) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::copy(axis_order, order.begin());
    std::int64_t stride = 1;
    for (std::size_t level = axes; level-- > 0;) {
      strides[order[level]] = stride;
      stride *= extents[order[level]];
    }
  }

  [[nodiscard]] std::int64_t offset(const Extents& index) const {
    return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
  }

  /// The level of the slowest axis that a contiguous range of `box` spans.
  [[nodiscard]] std::size_t run_level(const Box& box) const {
    std::size_t level = axes - 1;
    while (level > 0 && box.count[order[level]] == extents[order[level]]) --level;
    return level;
  }

  [[nodiscard]] std::int64_t run_length(const Box& box) const {
    if (axes == 0) return 1;
    const std::size_t axis = order[run_level(box)];
    return box.count[axis] * strides[axis];
  }

  /// The slowest axis along which `box`, of more than one element, can be cut.
  [[nodiscard]] std::size_t slowest_axis(const Box& box) const {
    return *std::ranges::find_if(order, [&](std::size_t axis) { return box.count[axis] > 1; });
  }

  void for_each_run(const Box& box, const RunVisitor& visit) const {
    const std::int64_t length = run_length(box);
    const std::int64_t total = box.volume();
    Extents index = box.start;
    for (std::int64_t done = 0; done < total; done += length) {
      visit(offset(index), length, done);
      for (std::size_t level = axes == 0 ? 0 : run_level(box); level-- > 0;) {
        const std::size_t axis = order[level];
        if (++index[axis] < box.start[axis] + box.count[axis]) break;
        index[axis] = box.start[axis];
      }
    }
  }
};

Box with_range(Box box, std::size_t axis, std::int64_t start, std::int64_t count) {
  box.start[axis] = start;
  box.count[axis] = count;
  return box;
}

std::pair<Box, Box> halves(const Box& box, std::size_t axis) {
  const std::int64_t half = box.count[axis] / 2;
  return {with_range(box, axis, box.start[axis], half),
          with_range(box, axis, box.start[axis] + half, box.count[axis] - half)};
}

/// Covers a slice with boxes of bounded size.
class Cutter {
 public:
  Cutter(const Slice& slice, const BoxLayout& memory, const BoxLayout& file, std::int64_t limit)
      : memory_(memory), file_(file), limit_(limit), direct_(slice.is_direct()) {
    if (memory.axes == 0) {
      tiles_.emplace_back();
    } else {
      cover(whole(slice.shape), 0, slice.begin, slice.end);
    }
  }

  [[nodiscard]] const std::vector<Box>& tiles() const { return tiles_; }

 private:
  /// A range is a partial row, whole rows and a partial row, and each partial row is a range.
  void cover(const Box& box, std::size_t level, std::int64_t begin, std::int64_t end) {
    const std::size_t axis = memory_.order[level];
    const std::int64_t row_size = memory_.strides[axis];
    while (begin < end) {
      const std::int64_t row = begin / row_size;
      const std::int64_t row_begin = row * row_size;
      const std::int64_t rows = begin == row_begin ? (end - begin) / row_size : 0;
      const std::int64_t stop =
          rows > 0 ? begin + rows * row_size : std::min(end, row_begin + row_size);
      if (rows > 0) {
        split(with_range(box, axis, row, rows));
      } else {
        cover(with_range(box, axis, row, 1), level + 1, begin - row_begin, stop - row_begin);
      }
      begin = stop;
    }
  }

  /// Each range is a system call in the file and, unless direct, a transfer in memory. So the cut
  /// goes where it leaves the shorter of the two longest.
  void split(const Box& box) {
    if (box.volume() <= limit_) {
      tiles_.push_back(box);
      return;
    }
    const auto shortest_run = [&](const Box& half) {
      return std::min(file_.run_length(half), memory_.run_length(half));
    };
    auto parts = halves(box, file_.slowest_axis(box));
    const auto other = halves(box, memory_.slowest_axis(box));
    if (!direct_ && shortest_run(other.first) > shortest_run(parts.first)) parts = other;
    split(parts.first);
    split(parts.second);
  }

  const BoxLayout& memory_;
  const BoxLayout& file_;
  std::int64_t limit_;
  bool direct_;
  std::vector<Box> tiles_;
};

bool is_row_major(const Slice& slice) {
  std::vector<int> order = slice.order;
  std::erase_if(order, [&](int axis) { return slice.shape[axis] == 1; });
  return std::ranges::is_sorted(order);
}

std::byte* room(std::vector<std::byte>& buffer, std::int64_t bytes) {
  if (std::ssize(buffer) < bytes) buffer = std::vector<std::byte>(bytes);
  return buffer.data();
}

}  // namespace

bool Slice::is_direct() const { return data != nullptr && (io_tuning().direct || !copy); }

std::int64_t Box::volume() const {
  return std::accumulate(count.begin(), count.begin() + axes, std::int64_t{1}, std::multiplies<>());
}

Box whole(const Shape& shape) {
  Box box{.axes = shape.size()};
  std::ranges::copy(shape, box.count.begin());
  return box;
}

void for_each_run(const Shape& shape, const Box& box, const RunVisitor& visit) {
  BoxLayout(whole(shape), {}).for_each_run(box, visit);
}

std::uint64_t Tiler::save(const Slice& slice, const ArrayType& array, const Transfer& write) {
  return move(slice, array, write, true);
}

std::uint64_t Tiler::load(const Slice& slice, const ArrayType& array, const Transfer& read) {
  return move(slice, array, read, false);
}

std::uint64_t Tiler::move(const Slice& slice, const ArrayType& array, const Transfer& transfer,
                          bool saving) {
  if (slice.begin >= slice.end) return 0;
  const std::int64_t size = size_of(array.element);
  const bool transposed = !is_row_major(slice);
  const bool direct = slice.is_direct();
  const BoxLayout memory(whole(slice.shape), slice.order);
  const BoxLayout file(whole(slice.shape), {});
  const Cutter cutter(
      slice, memory, file,
      std::min(io_tuning().tile, (transposed ? transposed_tile_bytes : tile_bytes) / size));

  std::uint64_t sum = 0;
  for (const Box& tile : cutter.tiles()) {
    const std::int64_t bytes = tile.volume() * size;
    // The tile in memory order: where it lies, or else staged.
    const Strided near =
        direct
            ? Strided{slice.data + (memory.offset(tile.start) - slice.begin) * size, memory.strides}
            : Strided{room(in_memory_order_, bytes), BoxLayout(tile, slice.order).strides};
    const Strided far =
        transposed ? Strided{room(in_file_order_, bytes), BoxLayout(tile, {}).strides} : near;
    const auto stage = [&] {
      memory.for_each_run(tile, [&](std::int64_t first, std::int64_t count, std::int64_t done) {
        slice.copy(first, count, near.data + done * size);
      });
    };
    Box box = tile;
    for (std::size_t axis = 0; axis < slice.offsets.size(); ++axis)
      box.start[axis] += slice.offsets[axis];

    if (saving && !direct) stage();
    if (saving && transposed) copy_strided(size, far, near, tile.count);
    transfer(box, far.data);
    for_each_run(array.shape, box, [&](std::int64_t first, std::int64_t count, std::int64_t done) {
      sum += checksum(far.data + done * size, size, first, count);
    });
    if (!saving && transposed) copy_strided(size, near, far, tile.count);
    if (!saving && !direct) stage();
  }
  return sum;
}

}  // namespace fusestep::detail::hdf5
