// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "range.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// Tensors side by side in one index space, which is cut into a consecutive shard per rank. Its
/// memory and time grow with the tensors and shards, not with the weights.
class Partition {
 public:
  /// Shards of nearly equal weight, cut on the edges of blocks counted from each tensor's start.
  /// Tensors start on multiples of `alignment`, which moves positions but no cut within a tensor.
  Partition(std::vector<std::int64_t> sizes, std::int64_t alignment, int shards,
            std::int64_t block);
  /// Shards of whole tensors. `owners` gives each tensor's shard, and must be sorted.
  Partition(std::vector<std::int64_t> sizes, std::int64_t alignment, int shards,
            const std::vector<int>& owners);

  [[nodiscard]] std::size_t tensors() const { return sizes_.size(); }
  [[nodiscard]] std::int64_t extent() const { return positions_.back(); }
  [[nodiscard]] std::int64_t position(std::size_t tensor) const { return positions_[tensor]; }
  [[nodiscard]] std::int64_t size(std::size_t tensor) const { return sizes_[tensor]; }

  /// A shard's positions.
  [[nodiscard]] Range shard(int index) const;
  /// The elements of `tensor`, counted from its start, that lie in a shard.
  [[nodiscard]] Range owned(std::size_t tensor, int index) const;

 private:
  Partition(std::vector<std::int64_t> sizes, std::int64_t alignment);

  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> positions_;  // of each tensor, then the extent
  std::vector<std::int64_t> cuts_;       // the start of each shard, then the extent
};

}  // namespace fusestep::detail
