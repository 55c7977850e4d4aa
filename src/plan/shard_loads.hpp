// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "range.hpp"

#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// The elements of a tensor that one shard holds.
struct Part {
  int shard;
  Range elements;
};

/// Cuts each tensor among all shards, or among as many as it has chunks, so that the shards' loads
/// stay within one chunk of each other.
class ShardLoads {
 public:
  ShardLoads() = default;
  explicit ShardLoads(const std::vector<int>& shards_by_key);

  /// The parts, none empty, start on the edges of chunks. `cost` is that of one element.
  std::vector<Part> cut(std::int64_t size, std::int64_t chunk_size, std::int64_t cost);

 private:
  struct Load {
    std::int64_t cost;   ///< beyond what all shards have
    std::uint32_t turn;  ///< among equal loads; consecutive turns are far apart in the tree
    std::int32_t place;  ///< in `shards_`

    auto operator<=>(const Load&) const = default;
  };

  /// Returns the place of the shard that took it.
  int add_to_lightest(std::int64_t cost);

  std::vector<int> shards_;
  std::vector<Load> heap_;
};

}  // namespace fusestep::detail
