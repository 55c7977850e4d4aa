// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "formats/selection.hpp"
#include "hdf5/catalog.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A dense block in memory, and its place in a row-major array.
struct BlockLayout {
  Shape array{};
  Shape block{};
  std::vector<int> order{};  ///< the block's axes, the slowest in memory first; empty for row-major
  Shape offsets{};           ///< empty for zeros
  std::int64_t first = 0;    ///< where the array starts in its dataset, which may hold several

  /// Returns this block_layout as `Slice` takes it, flattened if the block is one range of the
  /// array.
  [[nodiscard]] std::shared_ptr<const BlockLayout> shared() &&;
};

/// The elements of one array that this rank saves or loads: a range of a block, in memory order.
struct Slice {
  /// Copies these elements of the block to `host` in a save, and from it in a load. On `host` they
  /// are contiguous.
  using Copy = std::function<void(const Selection& elements, std::byte* host)>;

  std::size_t array = 0;  ///< its Node::number
  std::shared_ptr<const BlockLayout> block_layout{};
  Range range{};
  /// The range's first element, if it lies in host memory in the file's type.
  std::byte* data = nullptr;
  Copy copy{};  ///< used if `data` is null
  /// A save shows it all elements, a few at a time while they are in the cache. It throws if they
  /// are bad, and returns how many are infinite weights.
  std::function<std::int64_t(const std::byte* elements, std::int64_t count)> check{};
  mutable std::int64_t infinities = 0;  ///< the sum of what `check` has returned

  void inspect(const std::byte* elements, std::int64_t count) const {
    if (check) infinities += check(elements, count);
  }

  /// A range of a flat array.
  static Slice flat(std::size_t array, Range range, Copy copy);
};

/// Cuts a range of a row-major array, which has axes, into a few boxes, in their order.
void for_each_box(const Shape& shape, Range range,
                  const std::function<void(const PerAxis& start, const PerAxis& counts)>& visit);

/// A rectangular part of a slice.
class Tile {
 public:
  using Visit = std::function<void(const Tile&)>;

  /// Cuts the part of `slice` that lies among these elements of its dataset into a few tiles.
  static void cover(const Slice& slice, Range elements, const Visit& visit);

  /// The tile's elements, as positions in the dataset.
  [[nodiscard]] const Selection& in_file() const { return in_file_; }
  /// The tile's address, if it is contiguous in memory and in the file's order; otherwise null.
  [[nodiscard]] std::byte* as_it_lies(std::int64_t element_size) const;

  // `packed` has its elements side by side, in the file's order. `spare` is as large.
  void pack(std::int64_t element_size, std::byte* packed, std::byte* spare) const;
  void unpack(std::int64_t element_size, std::byte* packed, std::byte* spare) const;

 private:
  Tile(const Slice& slice, const PerAxis& start, const PerAxis& counts);
  void move(std::int64_t element_size, std::byte* packed, std::byte* spare, bool packs) const;

  const Slice& slice_;
  Selection in_file_;
  Selection in_memory_;
  bool is_transposed_ = false;
};

}  // namespace fusestep::detail::hdf5
