// SPDX-License-Identifier: Apache-2.0
#include "plan/slots.hpp"

#include <algorithm>
#include <map>

namespace fusestep::detail {
namespace {

using SharesByRank = std::map<int, std::vector<Bucket::Share>>;

/// Each replica of a shard takes an equal part of it, cut between packs.
SharesByRank deal_to_ranks(const Bucket& bucket, const RankGrid& grid) {
  SharesByRank by_shard;
  for (const Bucket::Share& share : bucket.shares) by_shard[share.shard].push_back(share);
  if (bucket.has_single_owners) return by_shard;

  SharesByRank by_rank;
  for (const auto& [shard, shares] : by_shard) {
    std::int64_t packs = 0;
    for (const Bucket::Share& share : shares) {
      packs += divide_up(share.elements.size(), pack_elements);
    }
    const std::int64_t room = divide_up(packs, grid.replicas()) * pack_elements;
    std::int64_t filled = 0;
    for (Bucket::Share share : shares) {
      while (!share.elements.empty()) {
        const Range taken = share.elements.slice(0, room - filled % room);
        by_rank[grid.rank_at(static_cast<int>(filled / room), shard)].push_back(
            {share.member, shard, taken});
        filled += round_up(taken.size(), pack_elements);
        share.elements.begin = taken.end;
      }
    }
  }
  return by_rank;
}

std::int64_t room_for(const std::vector<Bucket::Share>& shares) {
  std::int64_t room = 0;
  for (const Bucket::Share& share : shares) room += round_up(share.elements.size(), pack_elements);
  return room;
}

}  // namespace

SlotLayout lay_out_slots(const Bucket& bucket, const RankGrid& grid, int rank) {
  const SharesByRank by_rank = deal_to_ranks(bucket, grid);
  std::int64_t longest = 0;
  std::int64_t filled = 0;
  for (const auto& [holder, shares] : by_rank) {
    longest = std::max(longest, room_for(shares));
    filled += room_for(shares);
  }
  // Equal slots are padded to the longest. With a few whole matrices, or a small bucket on many
  // ranks, they would hold mostly padding.
  const bool are_equal = longest * grid.ranks() < 2 * filled;

  SlotLayout layout{.shares_sums = !bucket.has_single_owners && grid.replicas() > 1};
  const int own_shard = bucket.has_single_owners ? rank : grid.shard_of(rank);
  for (const auto& [holder, shares] : by_rank) {
    std::int64_t position = are_equal ? holder * longest : layout.size;
    const Range slot{position, position + room_for(shares)};
    for (const auto& [member, shard, elements] : shares) {
      const Run run{position, elements.begin, member, static_cast<std::int32_t>(elements.size())};
      layout.all.push_back(run);
      (shard == own_shard ? layout.held : layout.others).push_back(run);
      position += round_up(elements.size(), pack_elements);
    }
    if (holder == rank) layout.own_slot = slot;
    if (!are_equal) layout.uneven_slots.push_back({holder, slot});
    layout.size = slot.end;
  }
  if (are_equal) {
    layout.own_slot = {rank * longest, (rank + 1) * longest};
    layout.size = grid.ranks() * longest;
  }
  return layout;
}

}  // namespace fusestep::detail
