// SPDX-License-Identifier: Apache-2.0
#include "exchange/exchange.hpp"

#include "exchange/transport.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace fusestep::detail {
namespace {

void check_connection(const Connection& connection, const Channel& ranks) {
  const int per_node = connection.ranks_per_node;
  if (per_node < Connection::from_machine || (per_node > 0 && ranks.size() % per_node != 0)) {
    throw Error("sharding: ranks_per_node is " + std::to_string(per_node) +
                ", expected 0, from_machine or a divisor of the " + std::to_string(ranks.size()) +
                " ranks");
  }
  if (connection.reduction > Reduction::already_reduced || connection.transport > Transport::tree) {
    throw Error("sharding: reduction or transport is not one of its enumerators");
  }
  if (connection.clip_before_reduction && connection.reduction == Reduction::already_reduced) {
    throw Error(
        "sharding: clip_before_reduction is set, expected it off with the reduction "
        "already_reduced");
  }
  if (connection.clip_before_reduction && connection.reduce_each_call) {
    throw Error(
        "sharding: clip_before_reduction is set, expected it off with reduce_each_call: it needs "
        "each rank's own sum over the window");
  }
  if (connection.overlap && !ranks.allows_threads()) {
    throw Error(
        "sharding: overlap needs a second thread to call MPI; start MPI with MPI_Init_thread and "
        "MPI_THREAD_MULTIPLE");
  }
}

std::string describe_connection(const Connection& connection, const Tuning& tuning) {
  const auto line = [](const char* name, auto value) {
    return std::string("sharding: ") + name + " is " + std::to_string(static_cast<long>(value)) +
           '\n';
  };
  return line("reduction", connection.reduction) +
         line("clip_before_reduction", connection.clip_before_reduction) +
         line("ranks_per_node", connection.ranks_per_node) +
         line("broadcast_weights", connection.broadcast_weights) +
         line("transport", connection.transport) + line("overlap", connection.overlap) +
         line("reduce_each_call", connection.reduce_each_call) +
         line("chunk_size", tuning.chunk_size) + line("bucket", tuning.bucket);
}

std::shared_ptr<const RankGrid> form_grid(const Channel& ranks, int ranks_per_node,
                                          const std::vector<int>& nodes) {
  std::vector<int> rows(nodes.size());
  std::map<int, int> sizes;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (ranks_per_node != 0) rows[rank] = ranks_per_node > 0 ? rank / ranks_per_node : nodes[rank];
    ++sizes[rows[rank]];
  }
  if (ranks_per_node == Connection::from_machine) {
    ranks.agree(
        "Optimizer", [] {},
        [&] {
          return "sharding: ranks_per_node, as found on its machine, is " +
                 std::to_string(sizes[rows[ranks.rank()]]);
        });
  }
  return std::make_shared<const RankGrid>(nodes, rows);
}

}  // namespace

Exchange::Exchange(const Device& device, const Connection& connection)
    : channel_(connection.open_channel(device.tuning())) {
  const Channel& ranks = *channel_;
  ranks.agree(
      "Optimizer", [&] { check_connection(connection, ranks); },
      [&] { return describe_connection(connection, device.tuning()); });

  node_of_rank_ = ranks.nodes();
  Route route = open_route(device, connection, ranks, node_of_rank_);
  for (int rank = 0; rank < ranks.size() && device.tuning().node_of_rank; ++rank) {
    node_of_rank_[rank] = device.tuning().node_of_rank(rank);
  }
  const auto grid = form_grid(ranks, connection.ranks_per_node, node_of_rank_);
  const bool has_terms = ranks.size() > 1 || connection.clip_before_reduction;
  const bool reduces = has_terms && connection.reduction != Reduction::already_reduced;
  const bool overlaps = connection.overlap && ranks.size() > 1;
  distribution_ = {.is_sharded = true,
                   .ranks = ranks.size(),
                   .rank = ranks.rank(),
                   .shard = grid->shard_of(ranks.rank()),
                   .shards = grid->shards(),
                   .replica = grid->replica_of(ranks.rank()),
                   .reduces_gradients = reduces,
                   .averages_gradients = connection.reduction == Reduction::mean,
                   .clips_before_reduction = connection.clip_before_reduction,
                   .reduces_each_call = reduces && connection.reduce_each_call,
                   .broadcasts_weights = connection.broadcast_weights,
                   .overlaps = overlaps,
                   .starts_early = overlaps && reduces && !connection.clip_before_reduction &&
                                   !route.link->is_callers()};
  first_loads_ = ShardLoads(grid->shards_by_key());

  ranks.agree([&] {
    jobs_ = std::make_unique<JobQueue>(
        std::make_unique<Pipeline>(distribution_, grid, std::move(route)),
        overlaps ? std::optional(device.beside()) : std::nullopt, ranks.name(),
        device.tuning().patience_ms);
  });
  if (distribution_.overlaps) {
    closes_at_finalize_ = ranks.at_finalize([jobs = jobs_.get()] { jobs->close(); });
  }
}

std::shared_ptr<const Holders> Exchange::holders_among(const std::vector<int>& ranks,
                                                       int number) const {
  std::vector<int> nodes;
  nodes.reserve(ranks.size());
  for (const int rank : ranks) nodes.push_back(node_of_rank_[rank]);
  const auto place = std::ranges::find(ranks, distribution_.rank) - ranks.begin();
  return std::make_shared<const Holders>(Holders{
      ranks, static_cast<int>(place), RankGrid(nodes, std::vector<int>(ranks.size())), number});
}

void Exchange::check_is_sound(std::string_view call) const {
  if (!jobs_) return;
  if (const std::optional<JobQueue::Failure> failure = jobs_->failure()) {
    throw Error(std::string(call) + " is refused, since the exchange has failed (" + failure->text +
                "); save the optimizer, and start the job again");
  }
}

}  // namespace fusestep::detail
