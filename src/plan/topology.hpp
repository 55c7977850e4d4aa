// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "range.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// A group of ranks divides into at most so many groups at each level of a tree.
inline constexpr int widest_split = 8;
/// The most ranks that send one rank terms for one sum. It exceeds `widest_split - 1` because
/// groups may differ in size by one, and a member of a small group then hears from more.
inline constexpr int most_senders = 11;

/// One level of a reduce-scatter, as one rank sees it. An all-gather takes the same levels in
/// reverse, with each message turned round.
struct Level {
  struct Sent {
    int peer;
    Range keys;
  };
  struct Sender {
    int peer;
    bool is_first;  ///< whether this is its first level, at which it has summed nothing yet
  };
  struct Kept {
    Range keys;
    std::vector<Sender> senders;
  };

  std::vector<Sent> sent{};
  std::vector<Kept> kept{};
};

/// Ranks by their nodes, and the tree in which they reduce: first within each node, then among the
/// nodes. Each rank has a key, and each group of the tree holds a range of keys.
///
/// The data is divided into lanes, as many as the largest node has ranks. One rank of each node
/// carries a lane across the network, so in a smaller node some ranks carry several.
class Topology {
 public:
  /// `node_of_rank` may number the nodes in any way, and may cover more ranks than `ranks`.
  Topology(std::span<const int> ranks, std::span<const int> node_of_rank);

  [[nodiscard]] const std::vector<int>& ranks_by_key() const { return ranks_by_key_; }
  [[nodiscard]] std::int64_t key_of(int rank) const;
  /// The rank's levels of the tree. There are none if it is the only rank.
  [[nodiscard]] std::vector<Level> levels_of(int rank) const;

 private:
  struct Seat {
    int rank;
    int node;
    int index;  ///< within the node
  };

  [[nodiscard]] const Seat& seat_of(int rank) const;
  [[nodiscard]] Range lanes_of(int node, Range indices) const;
  [[nodiscard]] int carrier_of(std::int64_t lane, std::int64_t node) const;

  std::vector<std::vector<int>> nodes_;
  std::vector<Seat> seats_;  // by rank
  std::vector<int> ranks_by_key_;
  std::int64_t lanes_ = 1;
};

}  // namespace fusestep::detail
