// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "device/tuning.hpp"

#include <fusestep/options.hpp>

#include <functional>
#include <memory>
#include <optional>

namespace fusestep {
struct Sharding;
}

namespace fusestep::detail {

/// The options of `Sharding`, with any kind of channel in place of the MPI communicator.
struct Connection {
  /// Collective.
  std::function<std::unique_ptr<const Channel>(const Tuning&)> open_channel{};
  // begin generated in_cpp.members: Sharding
  static constexpr int from_machine = -1;
  Reduction reduction = Reduction::mean;
  bool clip_before_reduction = false;
  int ranks_per_node = 0;
  bool broadcast_weights = true;
  Transport transport = Transport::automatic;
  std::optional<bool> gpu_aware_mpi{};
  bool overlap = false;
  bool reduce_each_call = false;
  // end generated
};

/// Exists only in a build with MPI.
Connection connection_of(const Sharding& sharding);

/// How the work is divided, and this rank's part in it. The defaults are those of one process.
struct Distribution {
  bool is_sharded = false;  ///< even over one rank; a step then asks the host what to do
  int ranks = 1;
  int rank = 0;
  int shard = 0;
  int shards = 1;
  int replica = 0;
  bool reduces_gradients = false;
  bool averages_gradients = false;
  bool clips_before_reduction = false;
  bool reduces_each_call = false;
  bool broadcasts_weights = false;
  bool overlaps = false;
  bool starts_early = false;  ///< a reduction may start before its step

  /// Whether each call's sums over ranks are kept apart from the window's. The reduction can then
  /// start early, and be repeated without spoiling the window.
  [[nodiscard]] bool sums_calls_apart() const { return starts_early && reduces_each_call; }
};

}  // namespace fusestep::detail
