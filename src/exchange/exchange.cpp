// SPDX-License-Identifier: Apache-2.0
#include "exchange/exchange.hpp"

#include "comm/nccl_link.hpp"
#include "exchange/tree_pipeline.hpp"

#include <fusestep/config.hpp>
#include <fusestep/error.hpp>

#if FUSESTEP_HAS_MPI
#include "comm/gpu_support.hpp"
#include "exchange/shard_pipeline.hpp"
#endif

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace fusestep::detail {
namespace {

bool follows_tree(Transport transport) {
  return transport == Transport::automatic || transport == Transport::nccl;
}

void check_connection(const Connection& connection, const Device& device, const Channel& ranks) {
  const int per_node = connection.ranks_per_node;
  if (per_node < Connection::from_machine || (per_node > 0 && ranks.size() % per_node != 0)) {
    throw Error("sharding: ranks_per_node is " + std::to_string(per_node) +
                ", expected 0, Sharding::from_machine or a divisor of the " +
                std::to_string(ranks.size()) + " ranks");
  }
  if (connection.reduction > Reduction::already_reduced || connection.transport > Transport::nccl) {
    throw Error("sharding: reduction or transport is not one of its enumerators");
  }
  if (connection.clip_before_reduction && connection.reduction == Reduction::already_reduced) {
    throw Error(
        "sharding: clip_before_reduction is set, expected it off with Reduction::already_reduced");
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
  if (!follows_tree(connection.transport) && !ranks.is_mpi()) {
    throw Error(
        "sharding: the transports pairwise and collectives need MPI, expected automatic or nccl "
        "with a process group");
  }
  if (connection.transport == Transport::nccl && !has_nccl()) {
    throw Error(
        "sharding: transport is nccl, which this build of FuseStep lacks; build it with "
        "FUSESTEP_ENABLE_NCCL");
  }
  if (connection.transport == Transport::nccl && backend::has_device && device.is_host()) {
    throw Error("sharding: transport is nccl, expected another for an optimizer on the host");
  }
}

std::string describe_connection(const Connection& connection, Transport transport,
                                const Tuning& tuning) {
  const auto line = [](const char* name, auto value) {
    return std::string("sharding: ") + name + " is " + std::to_string(static_cast<long>(value)) +
           '\n';
  };
  return line("reduction", connection.reduction) +
         line("clip_before_reduction", connection.clip_before_reduction) +
         line("ranks_per_node", connection.ranks_per_node) +
         line("hierarchical", connection.hierarchical) +
         line("broadcast_weights", connection.broadcast_weights) + line("transport", transport) +
         line("storage", connection.storage.has_value()) + line("overlap", connection.overlap) +
         line("reduce_each_call", connection.reduce_each_call) + line("block", tuning.block) +
         line("bucket", tuning.bucket);
}

/// Without MPI, `automatic` picks NCCL on a GPU, since the data would otherwise go through the
/// host.
Transport chosen_transport(const Connection& connection, const Device& device,
                           const Channel& ranks) {
  const bool prefers_nccl = !ranks.is_mpi() && !device.is_host() && has_nccl();
  return connection.transport == Transport::automatic && prefers_nccl ? Transport::nccl
                                                                      : connection.transport;
}

bool must_stage([[maybe_unused]] const Connection& connection, Transport transport,
                const Device& device, [[maybe_unused]] const Channel& ranks) {
  if (transport == Transport::nccl) return false;
#if FUSESTEP_HAS_MPI
  if (ranks.is_mpi()) {
    if (connection.gpu_aware_mpi) return !*connection.gpu_aware_mpi;
    if (!device.is_host()) return !mpi_takes_gpu_memory(backend::kind, transport);
  }
#endif
  return !device.host_reaches_memory();
}

std::vector<int> find_nodes(const Channel& ranks, const Tuning& tuning) {
  std::vector<int> nodes = ranks.nodes();
  for (int rank = 0; rank < ranks.size() && tuning.node_of_rank; ++rank) {
    nodes[rank] = tuning.node_of_rank(rank);
  }
  return nodes;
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
  const Transport transport = chosen_transport(connection, device, ranks);
  std::optional<Device> second_thread;
  const auto prepare = [&] {
    check_connection(connection, device, ranks);
    if (connection.overlap && ranks.size() > 1) second_thread = device.for_second_thread();
  };
  ranks.agree("Optimizer", prepare,
              [&] { return describe_connection(connection, transport, device.tuning()); });

  node_of_rank_ = find_nodes(ranks, device.tuning());
  const auto grid = form_grid(ranks, connection.ranks_per_node, node_of_rank_);
  const bool has_terms = ranks.size() > 1 || connection.clip_before_reduction;
  const bool reduces = has_terms && connection.reduction != Reduction::already_reduced;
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
                   .overlaps = second_thread.has_value(),
                   .uses_tree = follows_tree(transport),
                   .storage = connection.storage};
  first_loads_ = ShardLoads(grid->shards_by_key());

  const bool stages = must_stage(connection, transport, device, ranks);
  std::unique_ptr<Pipeline> pipeline;
  if (distribution_.uses_tree) {
    // A bucket that starts early may have to wait for another rank's step. A wait on a GPU's stream
    // would block any call of the program's that waits for the whole device, and with it the step.
    // So the ranks first meet at a barrier on the host.
    std::shared_ptr<Barrier> barrier;
    if (transport == Transport::nccl && distribution_.overlaps) {
      barrier = std::make_shared<Barrier>(ranks.open_link(), ranks.rank(), ranks.size());
    }
    pipeline = make_tree_pipeline(
        distribution_, grid,
        transport == Transport::nccl ? open_nccl_link(device, ranks) : ranks.open_link(), barrier,
        stages);
  } else {
#if FUSESTEP_HAS_MPI
    pipeline = make_shard_pipeline(device, distribution_, ranks,
                                   {.uses_collectives = transport == Transport::collectives,
                                    .hierarchical = connection.hierarchical,
                                    .stages_on_host = stages});
#endif
  }
  const auto start = [&] {
    jobs_ = std::make_unique<JobQueue>(std::move(pipeline), std::move(second_thread), ranks.name(),
                                       device.tuning().patience_ms);
  };
  ranks.agree(start);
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
