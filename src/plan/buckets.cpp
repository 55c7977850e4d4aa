// SPDX-License-Identifier: Apache-2.0
#include "plan/buckets.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace fusestep::detail {
namespace {

/// Moves `wanted` of the `chunks` that are left in `parts` to the bucket, evenly from all parts.
void take_chunks(std::vector<Part>& parts, std::int64_t chunks, std::int64_t wanted,
                 std::int64_t chunk_size, Bucket& bucket) {
  const auto member = static_cast<std::int32_t>(bucket.tensors.size() - 1);
  std::int64_t owed = chunks / 2;
  for (Part& part : parts) {
    owed += divide_up(part.elements.size(), chunk_size) * wanted;
    if (owed < chunks) continue;
    const Range taken = part.elements.slice(0, owed / chunks * chunk_size);
    owed %= chunks;
    bucket.shares.push_back({member, part.shard, taken});
    bucket.size += taken.size();
    part.elements.begin = taken.end;
  }
  std::erase_if(parts, [](const Part& part) { return part.elements.empty(); });
}

}  // namespace

std::int64_t tree_capacity(std::int64_t elements, std::int64_t unit, bool has_doubles) {
  constexpr std::int64_t buckets = 30;
  return std::clamp(divide_up(elements, buckets), unit, (has_doubles ? 8 : 16) * unit);
}

std::int64_t collective_capacity(std::int64_t elements, std::int64_t unit, bool has_doubles,
                                 std::int64_t block_for_each_rank) {
  constexpr std::int64_t buckets = 8;
  const std::int64_t least = (has_doubles ? 16 : 32) * unit;
  return std::max(std::clamp(divide_up(elements, buckets), least, 4 * least), block_for_each_rank);
}

std::vector<Bucket> form_buckets(std::span<const BucketedTensor> tensors, std::int64_t capacity,
                                 std::int64_t chunk_size) {
  std::vector<Bucket> buckets;
  struct Open {
    std::size_t bucket;
    std::int64_t filled;
  };
  std::map<std::pair<int, bool>, Open> latest;
  for (const BucketedTensor& tensor : tensors) {
    std::vector<Part> parts(tensor.parts.begin(), tensor.parts.end());
    std::int64_t chunks = 0;
    for (const Part& part : parts) chunks += divide_up(part.elements.size(), chunk_size);
    for (std::int64_t room = tensor.largest_block; chunks > 0 || room > 0;) {
      const auto [entry, is_new] = latest.try_emplace({tensor.kind, tensor.has_single_owner});
      Open& open = entry->second;
      if (is_new || open.filled >= capacity) {
        open = {buckets.size(), 0};
        buckets.push_back({.kind = tensor.kind, .has_single_owners = tensor.has_single_owner});
      }
      Bucket& bucket = buckets[open.bucket];
      if (bucket.tensors.empty() || bucket.tensors.back() != tensor.tensor) {
        bucket.tensors.push_back(tensor.tensor);
      }
      const std::int64_t fitting = divide_up(capacity - open.filled, chunk_size);
      const std::int64_t wanted = std::min(chunks, fitting);
      if (wanted > 0) take_chunks(parts, chunks, wanted, chunk_size, bucket);
      chunks -= wanted;
      const std::int64_t reserved = std::min(room, fitting * chunk_size);
      open.filled = room > 0 ? open.filled + reserved : bucket.size;
      room -= reserved;
    }
  }
  return buckets;
}

}  // namespace fusestep::detail
