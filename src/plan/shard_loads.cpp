// SPDX-License-Identifier: Apache-2.0
#include "plan/shard_loads.hpp"

#include <algorithm>
#include <functional>
#include <map>

namespace fusestep::detail {
namespace {

std::uint32_t with_bits_reversed(std::uint32_t number) {
  std::uint32_t reversed = 0;
  for (unsigned bit = 0; bit < 32; ++bit) reversed = reversed << 1U | (number >> bit & 1U);
  return reversed;
}

}  // namespace

ShardLoads::ShardLoads(const std::vector<int>& shards_by_key) : shards_(shards_by_key) {
  for (std::int32_t place = 0; place < std::ssize(shards_); ++place) {
    heap_.push_back({0, with_bits_reversed(static_cast<std::uint32_t>(place)), place});
  }
  std::ranges::make_heap(heap_, std::greater<>());
}

int ShardLoads::add_to_lightest(std::int64_t cost) {
  std::ranges::pop_heap(heap_, std::greater<>());
  heap_.back().cost += cost;
  const int place = heap_.back().place;
  std::ranges::push_heap(heap_, std::greater<>());
  return place;
}

std::vector<Part> ShardLoads::cut(std::int64_t size, std::int64_t chunk_size, std::int64_t cost) {
  const int shards = static_cast<int>(shards_.size());
  const std::int64_t chunks = size / chunk_size;
  std::map<int, std::int64_t> counts;  // by place
  for (int place = 0; place < shards && chunks >= shards; ++place) {
    counts.emplace_hint(counts.end(), place, chunks / shards * chunk_size);
  }
  for (std::int64_t left = chunks % shards; left > 0; --left) {
    counts[add_to_lightest(chunk_size * cost)] += chunk_size;
  }
  // The last chunk may be short, so its shard's part comes last.
  const std::int64_t rest = size % chunk_size;
  const int last = rest > 0 ? add_to_lightest(rest * cost) : -1;

  std::vector<Part> parts;
  std::int64_t end = 0;
  for (const auto& [place, count] : counts) {
    if (place == last) continue;
    parts.push_back({shards_[place], {end, end + count}});
    end += count;
  }
  if (end < size) parts.push_back({shards_[last], {end, size}});
  return parts;
}

}  // namespace fusestep::detail
