// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/slice.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace fusestep::detail::hdf5 {
namespace {

using Order = std::array<std::size_t, max_axes>;  // the slowest axis first

Order order_of(const std::vector<int>& axes) {
  Order order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::copy(axes, order.begin());
  return order;
}

PerAxis per_axis(const Shape& numbers) {
  PerAxis all{};
  std::ranges::copy(numbers, all.begin());
  return all;
}

/// The strides of a dense array, by axis.
PerAxis strides_of(std::size_t axes, const PerAxis& extents, const Order& order = order_of({})) {
  PerAxis strides{};
  std::int64_t stride = 1;
  for (std::size_t level = axes; level-- > 0;) {
    strides[order[level]] = stride;
    stride *= extents[order[level]];
  }
  return strides;
}

struct Box {
  PerAxis start;
  PerAxis counts;
};

/// Cuts ranges of a dense array into boxes.
class Cutter {
 public:
  Cutter(const Shape& shape, const Order& order)
      : whole_{{}, per_axis(shape)},
        order_(order),
        strides_(strides_of(shape.size(), whole_.counts, order)) {}

  template <class Visit>
  void cut(Range range, const Visit& visit) const {
    cut(whole_, 0, range, visit);
  }

 private:
  /// Splits a range into a partial row, whole rows and a partial row. The whole rows form one box,
  /// and each partial row is cut likewise along the next axis.
  template <class Visit>
  void cut(Box box, std::size_t level, Range range, const Visit& visit) const {
    const std::size_t axis = order_[level];
    const std::int64_t row_size = strides_[axis];
    while (!range.empty()) {
      box.start[axis] = range.begin / row_size;
      const std::int64_t row_begin = box.start[axis] * row_size;
      const std::int64_t rows = range.begin == row_begin ? range.size() / row_size : 0;
      box.counts[axis] = std::max<std::int64_t>(rows, 1);
      const std::int64_t stop = std::min(range.end, row_begin + box.counts[axis] * row_size);
      if (rows > 0) {
        visit(box);
      } else {
        cut(box, level + 1, {range.begin - row_begin, stop - row_begin}, visit);
      }
      range.begin = stop;
    }
  }

  Box whole_;
  Order order_;
  PerAxis strides_;
};

}  // namespace

std::shared_ptr<const BlockLayout> BlockLayout::shared() && {
  offsets.resize(block.size());
  std::vector<int> long_axes = order;
  std::erase_if(long_axes, [&](int axis) { return block[axis] == 1; });
  // Whole rows in the file's order are one range, and so is a single number.
  const bool is_range =
      block.empty() || (std::ranges::is_sorted(long_axes) &&
                        std::equal(block.begin() + 1, block.end(), array.begin() + 1));
  if (is_range) {
    const std::int64_t offset =
        block.empty() ? 0 : offsets[0] * volume(Shape(array.begin() + 1, array.end()));
    *this = {
        .array = {volume(array)}, .block = {volume(block)}, .offsets = {offset}, .first = first};
  }
  return std::make_shared<const BlockLayout>(std::move(*this));
}

Slice Slice::flat(std::size_t array, Range range, Copy copy) {
  return {.array = array,
          .block_layout = BlockLayout{.array = {range.end}, .block = {range.end}}.shared(),
          .range = range,
          .copy = std::move(copy)};
}

void for_each_box(const Shape& shape, Range range,
                  const std::function<void(const PerAxis&, const PerAxis&)>& visit) {
  Cutter(shape, order_of({})).cut(range, [&](const Box& box) { visit(box.start, box.counts); });
}

void Tile::cover(const Slice& slice, Range elements, const Visit& visit) {
  const BlockLayout& place = *slice.block_layout;
  const Range wanted = Range{elements.begin - place.first, elements.end - place.first}.within(
      {0, volume(place.array)});
  const Cutter in_file(place.array, order_of({}));
  Cutter(place.block, order_of(place.order)).cut(slice.range, [&](const Box& held) {
    in_file.cut(wanted, [&](const Box& stored) {
      Box both{};
      for (std::size_t axis = 0; axis < place.block.size(); ++axis) {
        const std::int64_t start = stored.start[axis] - place.offsets[axis];
        const Range common = Range{start, start + stored.counts[axis]}.within(
            {held.start[axis], held.start[axis] + held.counts[axis]});
        if (common.empty()) return;
        both.start[axis] = common.begin;
        both.counts[axis] = common.size();
      }
      visit(Tile(slice, both.start, both.counts));
    });
  });
}

Tile::Tile(const Slice& slice, const PerAxis& start, const PerAxis& counts) : slice_(slice) {
  const BlockLayout& place = *slice.block_layout;
  const std::size_t axes = place.block.size();
  const Order order = order_of(place.order);
  const PerAxis block_strides = strides_of(axes, per_axis(place.block), order);
  in_file_ = {place.first, axes, counts, strides_of(axes, per_axis(place.array))};
  in_memory_.axes = axes;
  std::size_t latest_long_axis = 0;
  for (std::size_t level = 0; level < axes; ++level) {
    const std::size_t axis = order[level];
    in_file_.first += (place.offsets[axis] + start[axis]) * in_file_.strides[axis];
    in_memory_.first += start[axis] * block_strides[axis];
    in_memory_.counts[level] = counts[axis];
    in_memory_.strides[level] = block_strides[axis];
    if (counts[axis] == 1) continue;
    is_transposed_ |= axis < latest_long_axis;
    latest_long_axis = axis;
  }
}

std::byte* Tile::as_it_lies(std::int64_t element_size) const {
  if (slice_.data == nullptr || is_transposed_ || !in_memory_.is_range()) return nullptr;
  return slice_.data + (in_memory_.first - slice_.range.begin) * element_size;
}

void Tile::pack(std::int64_t element_size, std::byte* packed, std::byte* spare) const {
  move(element_size, packed, spare, true);
}

void Tile::unpack(std::int64_t element_size, std::byte* packed, std::byte* spare) const {
  move(element_size, packed, spare, false);
}

void Tile::move(std::int64_t element_size, std::byte* packed, std::byte* spare, bool packs) const {
  const bool is_direct = slice_.data != nullptr;
  const auto address_of = [&](std::int64_t element) {
    return slice_.data + (element - slice_.range.begin) * element_size;
  };
  if (!is_transposed_) {
    if (!is_direct) {
      // `copy` works on numbers, and those of a file need not be aligned.
      if (reinterpret_cast<std::uintptr_t>(packed) % element_size == 0)
        return slice_.copy(in_memory_, packed);
      const std::int64_t bytes = in_memory_.size() * element_size;
      if (!packs) std::memcpy(spare, packed, bytes);
      slice_.copy(in_memory_, spare);
      if (packs) std::memcpy(packed, spare, bytes);
      return;
    }
    return in_memory_.for_each_run([&](Range run, std::int64_t done) {
      std::byte* const ours = packed + done * element_size;
      std::memcpy(packs ? ours : address_of(run.begin), packs ? address_of(run.begin) : ours,
                  run.size() * element_size);
    });
  }
  const BlockLayout& place = *slice_.block_layout;
  const PerAxis& counts = in_file_.counts;
  const Strided in_file_order{packed, strides_of(in_file_.axes, counts)};
  const Strided in_memory_order{
      is_direct ? address_of(in_memory_.first) : spare,
      strides_of(in_file_.axes, is_direct ? per_axis(place.block) : counts, order_of(place.order))};
  if (packs && !is_direct) slice_.copy(in_memory_, spare);
  copy_strided(element_size, packs ? in_file_order : in_memory_order,
               packs ? in_memory_order : in_file_order, counts);
  if (!packs && !is_direct) slice_.copy(in_memory_, spare);
}

}  // namespace fusestep::detail::hdf5
