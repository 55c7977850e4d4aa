// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fusestep::detail::hdf5 {

/// The elements of one array that this rank saves or loads: a range, in memory order, of a dense
/// block of the array.
struct Slice {
  std::string path{};
  Shape shape{};             ///< of the block
  std::vector<int> order{};  ///< its axes, the slowest in memory first; empty for row-major
  Shape offsets{};           ///< of the block in the array; empty for zeros
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// Element `begin`, if the range lies in host memory in the file's type.
  std::byte* data = nullptr;
  /// Otherwise, copies elements [first, first + count) of the block: to `host` in a save, from it
  /// in a load.
  std::function<void(std::int64_t first, std::int64_t count, std::byte* host)> copy{};

  [[nodiscard]] bool is_direct() const;
};

using Extents = std::array<std::int64_t, max_axes>;

/// A rectangular part of an array, or the whole of one without axes.
struct Box {
  std::size_t axes = 0;
  Extents start{};
  Extents count{};

  [[nodiscard]] std::int64_t volume() const;
};

Box whole(const Shape& shape);

/// Calls `visit(first, count, done)` for each range of a row-major array that lies in `box`; `done`
/// is the number of elements in the ranges before.
using RunVisitor = std::function<void(std::int64_t first, std::int64_t count, std::int64_t done)>;
void for_each_run(const Shape& shape, const Box& box, const RunVisitor& visit);

/// Moves slices between memory and a file, as row-major boxes that fit its two buffers.
class Tiler {
 public:
  /// Reads or writes the box.
  using Transfer = std::function<void(const Box& box, std::byte* elements)>;

  /// Both return the slice's share of the array's checksum.
  std::uint64_t save(const Slice& slice, const ArrayType& array, const Transfer& write);
  std::uint64_t load(const Slice& slice, const ArrayType& array, const Transfer& read);

 private:
  std::uint64_t move(const Slice& slice, const ArrayType& array, const Transfer& transfer,
                     bool saving);

  std::vector<std::byte> in_file_order_;
  std::vector<std::byte> in_memory_order_;
};

}  // namespace fusestep::detail::hdf5
