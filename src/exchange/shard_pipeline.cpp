// SPDX-License-Identifier: Apache-2.0
#include "exchange/shard_pipeline.hpp"

#include "exchange/shard_mover.hpp"
#include "formats/numbers.hpp"

#include <algorithm>
#include <utility>

namespace fusestep::detail {
namespace {

/// Communicators for the rows and columns of a RankGrid. Every sum is formed on one rank and
/// copied, so replicas agree to the bit.
struct Communicators {
  MpiChannel::Owner world;
  MpiChannel::Owner row;
  MpiChannel::Owner column;
  MpiChannel::Owner by_slice;  // all ranks, in the order of their slices
  FailureNotices notices{world->handle()};
};

std::vector<Range> shards_of(const Partition& partition, int count) {
  std::vector<Range> shards;
  shards.reserve(static_cast<std::size_t>(count));
  for (int shard = 0; shard < count; ++shard) shards.push_back(partition.shard(shard));
  return shards;
}

FlatArray flat_array_of(const Partition& partition, const Job& job) {
  FlatArray array{.type = job.type, .segments = {}};
  for (std::size_t k = 0; k < job.arrays.size(); ++k) {
    if (job.arrays[k].data == nullptr || partition.size(k) == 0) continue;
    array.segments.push_back({job.arrays[k].data, partition.position(k), partition.size(k),
                              job.arrays[k].reach, job.arrays[k].strides});
  }
  return array;
}

/// Returns the address of the sum at the shard's first position. The sums of a shard's tensors are
/// laid out in memory as in the partition, so any one of them gives it.
void* start_of_sums(const Partition& partition, Range shard, const Job& job) {
  for (std::size_t k = 0; k < job.sums.size(); ++k) {
    if (job.sums[k].data == nullptr) continue;
    return Numbers{job.sums[k].data, arithmetic_type(job.type)}
        .from(shard.begin - partition.position(k) - job.sums[k].first)
        .data;
  }
  return nullptr;
}

class ShardPipeline final : public Pipeline {
 public:
  ShardPipeline(std::shared_ptr<Communicators> ranks, std::shared_ptr<ShardMover> mover,
                bool hierarchical)
      : ranks_(std::move(ranks)), mover_(std::move(mover)), hierarchical_(hierarchical) {}

  [[nodiscard]] std::unique_ptr<Pipeline> planned_for(const Device& device,
                                                      std::span<const ShardedTensors* const> sets,
                                                      std::size_t first_new) const override {
    auto pipeline = std::make_unique<ShardPipeline>(ranks_, mover_, hierarchical_);
    std::size_t most_tensors = 1;
    for (std::size_t set = 0; set < sets.size(); ++set) {
      if (!sets[set]->replicated) continue;
      std::vector<Member>& members = pipeline->buckets_.emplace_back();
      for (const std::size_t tensor : sets[set]->tensors) {
        members.push_back({set, members.size(), tensor});
      }
      if (set >= first_new) pipeline->broadcast_buckets_.push_back(members);
      pipeline->cuts_.push_back({sets[set]->partition, sets[set]->has_single_owners});
      most_tensors = std::max(most_tensors, members.size());
    }
    pipeline->segments_ = {device, "FuseStep::Exchange::segments", most_tensors};
    return pipeline;
  }

  void start(const Device& device, const Job& job, const std::function<void()>& pause) override {
    check_mpi_is_running();
    const std::function<void()> watch = [&] {
      ranks_->notices.check();
      pause();
    };
    const bool broadcasts = job.kind == Job::Kind::broadcast;
    const Cuts& cuts =
        cuts_[job.bucket + (broadcasts ? buckets_.size() - broadcast_buckets_.size() : 0)];
    const FlatArray array = flat_array_of(cuts.partition, job);
    const MpiChannel& owners = cuts.has_single_owners ? *ranks_->world : *ranks_->row;
    const DividedArray shards{device, watch, owners, array,
                              shards_of(cuts.partition, owners.size())};
    mover_->use(segments_);
    if (broadcasts) {
      mover_->broadcast(
          {device, watch, *ranks_->world, array, {Range{.end = cuts.partition.extent()}}});
    } else if (job.kind == Job::Kind::gather) {
      mover_->share_parts(shards);
    } else if (void* sum = start_of_sums(cuts.partition, shards.own_part(), job);
               cuts.has_single_owners) {
      mover_->sum_parts(shards, job.contribution, sum);
    } else {
      reduce(shards, job.contribution, sum);
    }
  }

  void give_up(const std::string& reason) override {
    if (!mpi_is_running()) return;
    if (!reason.empty()) ranks_->notices.send(reason);
    mover_->cancel();
  }

 private:
  struct Cuts {
    Partition partition;
    bool has_single_owners;
  };

  void reduce(const DividedArray& shards, const Contribution& contribution, void* sum) const {
    const Device& device = shards.device;
    const Range shard = shards.own_part();
    const Numbers sums{sum, arithmetic_type(shards.array.type)};
    FlatArray sum_array{.type = sums.type, .segments = {}};
    if (!shard.empty())
      sum_array.segments.push_back({sum, shard.begin, shard.size(), shard.size()});
    const DividedArray among_replicas{device, shards.pause, *ranks_->column, sum_array,
                                      slices_of({shard})};
    const Range slice = among_replicas.own_part();
    void* slice_sum = sums.from(slice.begin - shard.begin).data;

    if (hierarchical_ && ranks_->column->size() > 1) {
      if (contribution.onto_earlier_sum) {  // all replicas hold that sum; only one may add it
        device.zero(sum, (slice.begin - shard.begin) * size_of(sums.type));
        device.zero(sums.from(slice.end - shard.begin).data,
                    (shard.end - slice.end) * size_of(sums.type));
      }
      mover_->sum_parts(shards, contribution, sum);
      mover_->sum_parts(among_replicas, {}, slice_sum);
    } else {
      mover_->sum_parts(
          {device, shards.pause, *ranks_->by_slice, shards.array, slices_of(shards.parts)},
          contribution, slice_sum);
    }
    mover_->share_parts(among_replicas);
  }

  /// Each replica of a shard forms the sum of one slice of it.
  [[nodiscard]] std::vector<Range> slices_of(const std::vector<Range>& shards) const {
    const int replicas = ranks_->column->size();
    std::vector<Range> slices;
    for (const Range& shard : shards) {
      for (int replica = 0; replica < replicas; ++replica) {
        slices.push_back(shard.part(replica, replicas));
      }
    }
    return slices;
  }

  std::shared_ptr<Communicators> ranks_;
  std::shared_ptr<ShardMover> mover_;
  bool hierarchical_;
  std::vector<Cuts> cuts_;
  DeviceArray<Segment> segments_;
};

}  // namespace

std::unique_ptr<Pipeline> make_shard_pipeline(const Device& device,
                                              const Distribution& distribution,
                                              const Channel& ranks,
                                              const ShardPipelineOptions& options) {
  std::shared_ptr<ShardMover> mover;
  ranks.agree([&] {
    mover = std::make_shared<ShardMover>(
        device,
        ShardMover::Options{ranks.size(), options.uses_collectives, options.stages_on_host});
  });
  const auto& world = dynamic_cast<const MpiChannel&>(ranks);
  const int replicas = distribution.ranks / distribution.shards;
  // The braces fix the order of these collective calls.
  const std::shared_ptr<Communicators> communicators(new Communicators{
      world.split(0, world.rank()), world.split(distribution.replica, distribution.shard),
      world.split(distribution.shard, distribution.replica),
      world.split(0, distribution.shard * replicas + distribution.replica)});
  return std::make_unique<ShardPipeline>(communicators, mover, options.hierarchical);
}

}  // namespace fusestep::detail
