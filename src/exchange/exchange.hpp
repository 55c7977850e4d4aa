// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "exchange/distribution.hpp"
#include "exchange/job_queue.hpp"
#include "plan/holders.hpp"
#include "plan/shard_loads.hpp"

#include <memory>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// An optimizer's ranks, and the queue of what travels between them.
class Exchange {
 public:
  /// One process, which has nothing to move.
  Exchange() = default;
  /// Collective.
  Exchange(const Device& device, const Connection& connection);

  [[nodiscard]] const Distribution& distribution() const { return distribution_; }
  [[nodiscard]] const Channel& channel() const { return *channel_; }
  /// The shards' loads before any tensor has been added.
  [[nodiscard]] const ShardLoads& first_loads() const { return first_loads_; }
  /// The queue exists only in a sharded optimizer.
  [[nodiscard]] JobQueue& jobs() const { return *jobs_; }

  /// Describes a group of ranks that hold the same block. `ranks` must include this rank.
  [[nodiscard]] std::shared_ptr<const Holders> holders_among(const std::vector<int>& ranks,
                                                             int number) const;

  /// Throws once a transfer has failed.
  void check_is_sound(std::string_view call) const;

 private:
  Distribution distribution_;
  std::vector<int> node_of_rank_;
  ShardLoads first_loads_;
  std::unique_ptr<const Channel> channel_ = std::make_unique<Channel>();
  std::unique_ptr<JobQueue> jobs_;
  std::shared_ptr<void> closes_at_finalize_;
};

}  // namespace fusestep::detail
