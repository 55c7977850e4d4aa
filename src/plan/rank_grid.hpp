// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "topology.hpp"

#include <vector>

namespace fusestep::detail {

/// A row of ranks holds one replica of the state, a shard on each. A column holds the replicas of
/// one shard.
class RankGrid {
 public:
  /// The arguments give each rank's node and row, numbered in any way. Rows must be of equal
  /// length.
  RankGrid(const std::vector<int>& node_of_rank, const std::vector<int>& row_of_rank);

  [[nodiscard]] int ranks() const { return static_cast<int>(shard_of_rank_.size()); }
  [[nodiscard]] int shards() const { return static_cast<int>(columns_.size()); }
  [[nodiscard]] int replicas() const { return static_cast<int>(rows_.size()); }
  [[nodiscard]] int shard_of(int rank) const { return shard_of_rank_[rank]; }
  [[nodiscard]] int replica_of(int rank) const { return replica_of_rank_[rank]; }
  [[nodiscard]] int rank_at(int replica, int shard) const { return ranks_of_row_[replica][shard]; }

  [[nodiscard]] const Topology& world() const { return world_; }
  [[nodiscard]] const Topology& row(int replica) const { return rows_[replica]; }
  [[nodiscard]] const Topology& column(int shard) const { return columns_[shard]; }

  /// The shards, in the order of their keys in the first row.
  [[nodiscard]] std::vector<int> shards_by_key() const;

 private:
  Topology world_;
  std::vector<int> shard_of_rank_;
  std::vector<int> replica_of_rank_;
  std::vector<std::vector<int>> ranks_of_row_;
  std::vector<Topology> rows_;
  std::vector<Topology> columns_;
};

}  // namespace fusestep::detail
