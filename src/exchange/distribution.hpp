// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"

#include <fusestep/flat_storage.hpp>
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
  static constexpr int from_machine = -1;

  /// Collective.
  std::function<std::unique_ptr<const Channel>(const Tuning&)> open_channel{};
  Reduction reduction = Reduction::mean;
  bool clip_before_reduction = false;
  int ranks_per_node = 0;
  bool hierarchical = false;
  bool broadcast_weights = true;
  Transport transport = Transport::automatic;
  std::optional<bool> gpu_aware_mpi{};
  std::optional<FlatStorage> storage{};
  bool overlap = false;
  bool reduce_each_call = false;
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
  /// Each tensor is cut among all shards, and buckets travel through a tree. Otherwise each set of
  /// tensors is cut as a whole.
  bool uses_tree = false;
  std::optional<FlatStorage> storage{};

  /// Whether each call's sums over ranks are kept apart from the window's. The reduction can then
  /// start early, and be repeated without spoiling the window.
  [[nodiscard]] bool sums_calls_apart() const { return overlaps && reduces_each_call && uses_tree; }
};

}  // namespace fusestep::detail
