// SPDX-License-Identifier: Apache-2.0
#include "comm/gpu_support.hpp"
#include "comm/mpi_channel.hpp"
#include "exchange/bucket_pipeline.hpp"
#include "exchange/exchange.hpp"
#include "formats/numbers.hpp"

#include <fusestep/error.hpp>
#include <fusestep/sharding.hpp>

namespace fusestep::detail {
namespace {

void check_sharding(const Sharding& sharding, int ranks) {
  const int per_node = sharding.ranks_per_node;
  if (per_node < Sharding::from_machine || (per_node > 0 && ranks % per_node != 0)) {
    throw Error("sharding: ranks_per_node is " + std::to_string(per_node) +
                ", expected 0, Sharding::from_machine or a divisor of the " +
                std::to_string(ranks) + " ranks");
  }
  if (sharding.reduction > Reduction::already_reduced ||
      sharding.transport > Transport::collectives) {
    throw Error("sharding: reduction or transport is not one of its enumerators");
  }
  if (sharding.clip_before_reduction && sharding.reduction == Reduction::already_reduced) {
    throw Error(
        "sharding: clip_before_reduction is set, expected it off with Reduction::already_reduced");
  }
}

std::string describe(const Sharding& sharding, const Tuning& tuning) {
  const auto line = [](const char* name, auto value) {
    return std::string("sharding: ") + name + " is " + std::to_string(static_cast<long>(value)) +
           '\n';
  };
  return line("reduction", sharding.reduction) +
         line("clip_before_reduction", sharding.clip_before_reduction) +
         line("ranks_per_node", sharding.ranks_per_node) +
         line("hierarchical", sharding.hierarchical) +
         line("broadcast_weights", sharding.broadcast_weights) +
         line("transport", sharding.transport) + line("storage", sharding.storage.has_value()) +
         line("block", tuning.block) + line("bucket", tuning.bucket);
}

/// The ranks form a grid: a node is a row, and holds each shard once; a column holds the replicas
/// of one shard. Every sum is formed on one rank and copied, so replicas agree to the bit.
class MpiExchange final : public Exchange {
 public:
  MpiExchange(const Device& device, const Sharding& sharding)
      : world_(MpiChannel::over(sharding.comm, device.tuning().bucket)),
        hierarchical_(sharding.hierarchical) {
    const auto prepare = [&] {
      check_sharding(sharding, world_->size());
      const bool mpi_reaches_memory = sharding.gpu_aware_mpi.value_or(
          device.is_host() ? device.host_reaches_memory()
                           : mpi_takes_gpu_memory(backend::kind, sharding.transport));
      pipeline_ =
          BucketPipeline(device, {.ranks = world_->size(),
                                  .uses_collectives = sharding.transport == Transport::collectives,
                                  .stages_on_host = !mpi_reaches_memory});
    };
    world_->agree("Optimizer", prepare, [&] { return describe(sharding, device.tuning()); });
    form_grid(sharding.ranks_per_node);

    const bool has_terms = world_->size() > 1 || sharding.clip_before_reduction;
    distribution_ = {
        .is_sharded = true,
        .ranks = world_->size(),
        .shard = node_->rank(),
        .shards = node_->size(),
        .replica = column_->rank(),
        .reduces_gradients = has_terms && sharding.reduction != Reduction::already_reduced,
        .averages_gradients = sharding.reduction == Reduction::mean,
        .clips_before_reduction = sharding.clip_before_reduction,
        .broadcasts_weights = sharding.broadcast_weights,
        .storage = sharding.storage};
  }

  [[nodiscard]] const Channel& channel() const override { return *world_; }

  void reserve(const Device& device, std::size_t segments) override {
    pipeline_.reserve(device, segments);
  }

  void reduce(const Device& device, const Partition& partition, const FlatArray& gradients,
              const Contribution& contribution, void* sum) override {
    const Range shard = partition.shard(distribution_.shard);
    const Numbers sums{sum, arithmetic_type(gradients.type)};
    FlatArray sum_array{.type = sums.type, .segments = {}};
    if (!shard.empty())
      sum_array.segments.push_back({sum, shard.begin, shard.size(), shard.size()});
    const DividedArray among_replicas{device, *column_, sum_array, slices_of({shard})};
    const Range slice = among_replicas.own_part();
    void* slice_sum = sums.from(slice.begin - shard.begin).data;

    if (hierarchical_ && column_->size() > 1) {
      if (contribution.onto_earlier_sum) {  // every replica holds it, and one is to count it
        device.zero(sum, (slice.begin - shard.begin) * size_of(sums.type));
        device.zero(sums.from(slice.end - shard.begin).data,
                    (shard.end - slice.end) * size_of(sums.type));
      }
      pipeline_.sum_parts({device, *node_, gradients, shards_of(partition)}, contribution, sum);
      pipeline_.sum_parts(among_replicas, {}, slice_sum);
    } else {
      pipeline_.sum_parts({device, *by_slice_, gradients, slices_of(shards_of(partition))},
                          contribution, slice_sum);
    }
    pipeline_.share_parts(among_replicas);
  }

  void share(const Device& device, const Partition& partition, const FlatArray& weights) override {
    pipeline_.share_parts({device, *node_, weights, shards_of(partition)});
  }

  void broadcast(const Device& device, const Partition& partition,
                 const FlatArray& weights) override {
    pipeline_.broadcast({device, *world_, weights, {Range{.end = partition.extent()}}});
  }

 private:
  void form_grid(int ranks_per_node) {
    if (ranks_per_node == Sharding::from_machine) {
      node_ = world_->split_by_machine();
      world_->agree(
          "Optimizer", [] {},
          [&] {
            return "sharding: ranks_per_node, as found on its machine, is " +
                   std::to_string(node_->size());
          });
    } else {
      node_ =
          world_->split(ranks_per_node == 0 ? 0 : world_->rank() / ranks_per_node, world_->rank());
    }
    column_ = world_->split(node_->rank(), node_->lowest(world_->rank()));
    by_slice_ = world_->split(0, node_->rank() * column_->size() + column_->rank());
  }

  [[nodiscard]] std::vector<Range> shards_of(const Partition& partition) const {
    std::vector<Range> shards;
    shards.reserve(static_cast<std::size_t>(distribution_.shards));
    for (int shard = 0; shard < distribution_.shards; ++shard)
      shards.push_back(partition.shard(shard));
    return shards;
  }

  /// Each replica of a shard forms the sum of one slice of it.
  [[nodiscard]] std::vector<Range> slices_of(const std::vector<Range>& shards) const {
    std::vector<Range> slices;
    for (const Range& shard : shards) {
      for (int replica = 0; replica < column_->size(); ++replica) {
        slices.push_back(shard.part(replica, column_->size()));
      }
    }
    return slices;
  }

  MpiChannel::Owner world_;
  MpiChannel::Owner node_;
  MpiChannel::Owner column_;
  MpiChannel::Owner by_slice_;  // all ranks, in the order of their slices
  BucketPipeline pipeline_;
  bool hierarchical_;
};

}  // namespace

std::unique_ptr<Exchange> connect(const Device& device, const Sharding& sharding) {
  return std::make_unique<MpiExchange>(device, sharding);
}

}  // namespace fusestep::detail
