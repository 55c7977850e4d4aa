// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/slice.hpp"
#include "hdf5/windows.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// Moves elements between the ranks that hold them and the aggregators of a file's windows, with a
// few windows' worth of memory. Both calls are collective, and raise a failure on all ranks.

namespace fusestep::detail::hdf5 {

/// Where an array's elements lie in a file. They need not be aligned.
struct StoredArray {
  std::int64_t address = 0;
  std::int64_t elements = 0;
  std::int64_t element_size = 1;

  [[nodiscard]] Range bytes_of(Range range) const {
    return {address + range.begin * element_size, address + range.end * element_size};
  }
  [[nodiscard]] Range bytes() const { return bytes_of({0, elements}); }
  /// The elements whose first byte is among these.
  [[nodiscard]] Range starting_in(Range range) const;
};

/// Copies rank 0's `arrays` to every rank. Collective.
void share_arrays(const Channel& ranks, std::vector<StoredArray>& arrays);

/// Spare bytes around a window's buffer, enough for an element that crosses the window's edge.
inline constexpr std::int64_t window_margin = 64;

struct Aggregation {
  const Channel& ranks;
  const Windows& windows;
  std::span<const StoredArray> arrays;  ///< by Slice::array
  std::span<const Slice> slices;        ///< this rank's

  /// Calls `write(window, bytes)` on each window's aggregator; the slices cover the file once.
  /// Returns this rank's share of each array's checksum.
  std::vector<std::uint64_t> gather(
      const std::function<void(std::int64_t window, const std::byte* bytes)>& write) const;

  /// Fills the slices. For each window that any needs, its aggregator calls `read(window, bytes)`,
  /// which provides the elements that start in it.
  void scatter(const std::function<void(std::int64_t window, std::byte* bytes)>& read) const;
};

}  // namespace fusestep::detail::hdf5
