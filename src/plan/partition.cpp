// SPDX-License-Identifier: Apache-2.0
#include "plan/partition.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace fusestep::detail {

Partition::Partition(std::vector<std::int64_t> sizes, std::int64_t alignment)
    : sizes_(std::move(sizes)), positions_{0}, cuts_{0} {
  positions_.reserve(sizes_.size() + 1);
  for (const std::int64_t size : sizes_) {
    positions_.push_back(positions_.back() + round_up(size, alignment));
  }
}

Partition::Partition(std::vector<std::int64_t> sizes, std::int64_t alignment, int shards,
                     const std::vector<int>& owners)
    : Partition(std::move(sizes), alignment) {
  for (int index = 1; index <= shards; ++index) {
    cuts_.push_back(
        positions_[std::lower_bound(owners.begin(), owners.end(), index) - owners.begin()]);
  }
}

Partition::Partition(std::vector<std::int64_t> sizes, std::int64_t alignment, int shards,
                     std::int64_t block)
    : Partition(std::move(sizes), alignment) {
  const Range weights{.end = std::accumulate(sizes_.begin(), sizes_.end(), std::int64_t{0})};
  std::size_t tensor = 0;
  std::int64_t before = 0;  // weights in the tensors before `tensor`
  for (int index = 1; index < shards; ++index) {
    const std::int64_t target = weights.part(index, shards).begin;
    while (tensor < tensors() && before + sizes_[tensor] <= target) before += sizes_[tensor++];
    if (tensor == tensors()) break;
    const std::int64_t inside = target - before;
    const std::int64_t below = inside / block * block;
    const std::int64_t above = std::min(below + block, sizes_[tensor]);
    const std::int64_t edge = inside - below <= above - inside ? below : above;
    cuts_.push_back(edge == sizes_[tensor] ? positions_[tensor + 1] : positions_[tensor] + edge);
  }
  cuts_.resize(static_cast<std::size_t>(shards) + 1, extent());
}

Range Partition::shard(int index) const {
  const auto at = static_cast<std::size_t>(index);
  return {.begin = cuts_[at], .end = cuts_[at + 1]};
}

Range Partition::owned(std::size_t tensor, int index) const {
  const auto inside = [&](std::int64_t cut) {
    return std::clamp<std::int64_t>(cut - positions_[tensor], 0, sizes_[tensor]);
  };
  return {.begin = inside(shard(index).begin), .end = inside(shard(index).end)};
}

}  // namespace fusestep::detail
