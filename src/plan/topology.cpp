// SPDX-License-Identifier: Apache-2.0
#include "plan/topology.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace fusestep::detail {
namespace {

/// One level of a tree over members that are numbered from 0, as one of them sees it.
struct Split {
  Range kept{};
  std::vector<std::pair<std::int64_t, Range>> sent{};  ///< to a member, for the group that it is in
  std::vector<std::int64_t> senders{};
};

/// The fewest groups per level that need no more levels than `widest_split` groups would.
std::int64_t groups_among(std::int64_t members) {
  const auto levels_with = [&](std::int64_t groups) {
    int levels = 0;
    for (std::int64_t reach = 1; reach < members; reach *= groups) ++levels;
    return levels;
  };
  std::int64_t groups = 2;
  while (levels_with(groups) > levels_with(widest_split)) ++groups;
  return groups;
}

/// The levels of the tree as member `own` sees them. The members outside a group are dealt out in
/// turn to its members, so that all receive about as much.
std::vector<Split> splits_of(std::int64_t members, std::int64_t own) {
  std::vector<Split> splits;
  for (Range all{.end = members}; all.size() > 1; all = splits.back().kept) {
    const std::int64_t groups = groups_among(all.size());
    std::int64_t home = 0;
    while (all.part(home, groups).end <= own) ++home;
    Split& split = splits.emplace_back(Split{.kept = all.part(home, groups)});
    for (std::int64_t ahead = 1; ahead < groups; ++ahead) {
      const Range group = all.part((home + ahead) % groups, groups);
      const std::int64_t turn = own - all.begin - (own >= group.end ? group.size() : 0);
      split.sent.emplace_back(group.begin + turn % group.size(), group);
    }
    const std::int64_t size = split.kept.size();
    for (std::int64_t turn = own - split.kept.begin; turn < all.size() - size; turn += size) {
      const std::int64_t member = all.begin + turn;
      split.senders.push_back(member < split.kept.begin ? member : member + size);
    }
  }
  return splits;
}

}  // namespace

Topology::Topology(std::span<const int> ranks, std::span<const int> node_of_rank) {
  std::map<int, int> numbers;
  for (const int rank : ranks) {
    const auto [entry, is_new] = numbers.try_emplace(node_of_rank[rank], std::ssize(nodes_));
    if (is_new) nodes_.emplace_back();
    std::vector<int>& node = nodes_[entry->second];
    seats_.push_back({rank, entry->second, static_cast<int>(node.size())});
    node.push_back(rank);
    lanes_ = std::max<std::int64_t>(lanes_, std::ssize(node));
  }
  std::ranges::sort(seats_, {}, &Seat::rank);
  std::map<std::int64_t, int> by_key;
  for (const int rank : ranks) by_key.emplace(key_of(rank), rank);
  for (const auto& [key, rank] : by_key) ranks_by_key_.push_back(rank);
}

const Topology::Seat& Topology::seat_of(int rank) const {
  // A topology usually covers all ranks, and then a rank is its own index.
  if (rank < std::ssize(seats_) && seats_[rank].rank == rank) return seats_[rank];
  return *std::ranges::lower_bound(seats_, rank, {}, &Seat::rank);
}

Range Topology::lanes_of(int node, Range indices) const {
  const std::int64_t size = std::ssize(nodes_[node]);
  return {.begin = indices.begin * lanes_ / size, .end = indices.end * lanes_ / size};
}

int Topology::carrier_of(std::int64_t lane, std::int64_t node) const {
  return nodes_[node][((lane + 1) * std::ssize(nodes_[node]) - 1) / lanes_];
}

std::int64_t Topology::key_of(int rank) const {
  const Seat& seat = seat_of(rank);
  return lanes_of(seat.node, {seat.index, seat.index + 1}).begin * std::ssize(nodes_) + seat.node;
}

std::vector<Level> Topology::levels_of(int rank) const {
  const Seat& seat = seat_of(rank);
  const std::vector<int>& node = nodes_[seat.node];
  const std::int64_t nodes = std::ssize(nodes_);
  std::vector<Level> levels;

  const auto keys_within_node = [&](Range indices) {
    const Range lanes = lanes_of(seat.node, indices);
    return Range{.begin = lanes.begin * nodes, .end = lanes.end * nodes};
  };
  for (const Split& split : splits_of(std::ssize(node), seat.index)) {
    const bool is_first = levels.empty();
    Level& level = levels.emplace_back();
    for (const auto& [to, group] : split.sent) {
      level.sent.push_back({node[to], keys_within_node(group)});
    }
    level.kept.push_back({keys_within_node(split.kept), {}});
    for (const std::int64_t from : split.senders) {
      level.kept.back().senders.push_back({node[from], is_first});
    }
  }

  const Range lanes = lanes_of(seat.node, {seat.index, seat.index + 1});
  bool is_top = true;
  for (const Split& split : splits_of(nodes, seat.node)) {
    Level& level = levels.emplace_back();
    for (std::int64_t lane = lanes.begin; lane < lanes.end; ++lane) {
      const auto keys_of = [&](Range group) {
        return Range{.begin = lane * nodes + group.begin, .end = lane * nodes + group.end};
      };
      for (const auto& [to, group] : split.sent) {
        level.sent.push_back({carrier_of(lane, to), keys_of(group)});
      }
      level.kept.push_back({keys_of(split.kept), {}});
      for (const std::int64_t from : split.senders) {
        level.kept.back().senders.push_back(
            {carrier_of(lane, from), is_top && nodes_[from].size() == 1});
      }
    }
    is_top = false;
  }
  return levels;
}

}  // namespace fusestep::detail
