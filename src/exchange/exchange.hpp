// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "exchange/distribution.hpp"
#include "exchange/job_queue.hpp"
#include "plan/shard_loads.hpp"

#include <memory>
#include <string_view>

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
  /// Those of no tensors.
  [[nodiscard]] const ShardLoads& first_loads() const { return first_loads_; }
  /// Only when sharded.
  [[nodiscard]] JobQueue& jobs() const { return *jobs_; }

  /// Throws once a transfer has failed.
  void check_is_sound(std::string_view call) const;

 private:
  Distribution distribution_;
  ShardLoads first_loads_;
  std::unique_ptr<const Channel> channel_ = std::make_unique<Channel>();
  std::unique_ptr<JobQueue> jobs_;
  std::shared_ptr<void> closes_at_finalize_;
};

}  // namespace fusestep::detail
