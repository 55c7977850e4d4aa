// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/bytes/domains.hpp"
#include "hdf5/bytes/slice.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// Moves elements between the ranks that hold them and the aggregators of a file's domains, with a
// few domains' worth of memory. Both calls are collective, and raise a failure on all ranks.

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

/// Spare bytes around a domain's buffer, enough for an element that crosses the domain's edge.
inline constexpr std::int64_t domain_margin = 64;

struct Aggregation {
  const Channel& ranks;
  const Domains& domains;
  std::span<const StoredArray> arrays;  ///< by Slice::array
  std::span<const Slice> slices;        ///< this rank's

  /// Calls `write(domain, bytes)` on each domain's aggregator; the slices cover the file once.
  /// Returns this rank's share of each array's checksum.
  std::vector<std::uint64_t> gather(
      const std::function<void(std::int64_t domain, const std::byte* bytes)>& write) const;

  /// Fills the slices. For each domain that any needs, its aggregator calls `read(domain, bytes)`,
  /// which provides the elements that start in it.
  void scatter(const std::function<void(std::int64_t domain, std::byte* bytes)>& read) const;
};

}  // namespace fusestep::detail::hdf5
