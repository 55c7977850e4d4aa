// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/distribution.hpp"
#include "exchange/moving_job.hpp"
#include "exchange/transport.hpp"
#include "plan/holders.hpp"
#include "plan/shard_loads.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace fusestep::detail {

/// Tensors that were added together and are held alike, and how they are cut into shards.
struct ShardedTensors {
  std::vector<std::size_t> tensors;
  std::vector<std::int64_t> sizes{};
  std::vector<std::vector<Part>> parts{};  ///< by tensor, if they are cut into shards
  bool replicated = true;          ///< false for pieces that one rank holds, which are not cut
  bool has_single_owners = false;  ///< matrices: each part belongs to one of all ranks
  std::shared_ptr<const Holders> holders{};  ///< of blocks that several ranks hold
  /// With `holders`: each tensor's largest block on any rank.
  std::vector<std::int64_t> largest_blocks{};
  DataType weight_type{};
  DataType gradient_type{};
  DataType window_type{};
};

/// The buckets of an optimizer's tensors, and the jobs that are moving them. All ranks must start
/// the same jobs in the same order.
class Pipeline {
 public:
  struct Member {
    std::size_t set;  ///< of the ShardedTensors
    std::size_t index;
    std::size_t tensor;
  };
  using Buckets = std::vector<std::vector<Member>>;
  using Sets = std::span<const ShardedTensors* const>;

  /// Makes a pipeline without tensors.
  Pipeline(const Distribution& distribution, std::shared_ptr<const RankGrid> grid, Route route);

  /// Returns a pipeline on the same route for these tensors. The sets from `first_new` on are yet
  /// to be broadcast. The call is not collective, and leaves this pipeline unchanged.
  [[nodiscard]] std::unique_ptr<Pipeline> planned_for(const Device& device, Sets sets,
                                                      std::size_t first_new) const;

  /// The members of a bucket have the same types.
  [[nodiscard]] const Buckets& buckets() const { return buckets_; }
  [[nodiscard]] const Buckets& broadcast_buckets() const { return broadcast_buckets_; }
  [[nodiscard]] Link& link() const { return *route_.link; }

  [[nodiscard]] bool has_room() const { return open_jobs() < std::ssize(jobs_); }
  /// If it has to wait, it calls `pause` meanwhile.
  void start(const Device& device, const Job& job, const std::function<void()>& pause);
  /// Returns whether a job got further.
  bool advance(const Device& device);
  /// The number of jobs from the oldest unfinished one to the latest that has started.
  [[nodiscard]] std::int64_t open_jobs() const {
    return static_cast<std::int64_t>(started_ - ended_);
  }
  /// See Link::give_up. The pipeline must then never be destroyed.
  void give_up(const std::string& reason) const;

 private:
  using Bytes = std::array<std::int64_t, JobBuffers::count>;

  void note_ends();
  Buckets plan_buckets(const Tuning& tuning, Sets sets, const std::vector<Member>& members,
                       bool broadcasts, Bytes& needed);
  [[nodiscard]] Bytes needs_of(const PlannedBucket& bucket, std::int64_t size, DataType weights,
                               bool reduces) const;
  void upload_runs(const Device& device);
  void reserve_buffers(const Device& device, const Bytes& needed);

  Distribution distribution_;
  std::shared_ptr<const RankGrid> grid_;
  Route route_;
  std::int64_t long_run_ = 0;
  Buckets buckets_;
  Buckets broadcast_buckets_;
  std::vector<PlannedBucket> planned_;  // the buckets, and then those to broadcast
  DeviceArray<Run> runs_;
  DeviceArray<Address> addresses_;
  std::vector<JobBuffers> buffers_;  // by slot
  std::vector<std::unique_ptr<MovingJob>> jobs_;
  std::size_t started_ = 0;
  std::size_t ended_ = 0;
};

}  // namespace fusestep::detail
