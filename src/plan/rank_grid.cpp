// SPDX-License-Identifier: Apache-2.0
#include "plan/rank_grid.hpp"

#include <map>
#include <numeric>

namespace fusestep::detail {
namespace {

std::vector<int> all_ranks(std::size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

RankGrid::RankGrid(const std::vector<int>& node_of_rank, const std::vector<int>& row_of_rank)
    : world_(all_ranks(node_of_rank.size()), node_of_rank) {
  std::map<int, int> replicas;
  for (int rank = 0; const int row : row_of_rank) {
    const auto [entry, is_new] = replicas.try_emplace(row, std::ssize(ranks_of_row_));
    if (is_new) ranks_of_row_.emplace_back();
    replica_of_rank_.push_back(entry->second);
    shard_of_rank_.push_back(static_cast<int>(ranks_of_row_[entry->second].size()));
    ranks_of_row_[entry->second].push_back(rank++);
  }
  for (const std::vector<int>& ranks : ranks_of_row_) rows_.emplace_back(ranks, node_of_rank);
  for (std::size_t shard = 0; shard < ranks_of_row_.front().size(); ++shard) {
    std::vector<int> ranks;
    ranks.reserve(ranks_of_row_.size());
    for (const std::vector<int>& row : ranks_of_row_) ranks.push_back(row[shard]);
    columns_.emplace_back(ranks, node_of_rank);
  }
}

std::vector<int> RankGrid::shards_by_key() const {
  std::vector<int> shards;
  for (const int rank : rows_.front().ranks_by_key()) shards.push_back(shard_of(rank));
  return shards;
}

}  // namespace fusestep::detail
