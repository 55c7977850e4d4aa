// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/options.hpp>

#include <mpi.h>

#include <optional>

namespace fusestep {

// begin generated in_cpp.declarations: Sharding
/// Makes an optimizer data-parallel: each rank keeps and updates its share of the state.
struct Sharding {
  /// A value for `ranks_per_node` that groups the ranks which share a machine's memory.
  static constexpr int from_machine = -1;
  /// The ranks to shard over. The optimizer duplicates it, so your own messages are not disturbed.
  MPI_Comm comm = MPI_COMM_NULL;
  Reduction reduction = Reduction::mean;
  /// Clips each rank's own gradient, instead of the reduced one. No tensor may be a piece.
  bool clip_before_reduction = false;
  /// If above 0, each run of this many consecutive ranks holds a full replica of the state, and
  /// shards it among themselves. 0 shards one copy over all ranks.
  int ranks_per_node = 0;
  /// Starts by copying rank 0's weights to the other ranks.
  bool broadcast_weights = true;
  Transport transport = Transport::automatic;
  /// Whether MPI accepts device memory. If not, the tree's messages pass through pinned host
  /// buffers. By default, FuseStep asks the MPI library.
  std::optional<bool> gpu_aware_mpi{};
  /// Moves gradients and weights while you compute: see `gradients_ready` and `wait_for_weights`.
  /// Under MPI it needs MPI_THREAD_MULTIPLE.
  bool overlap = false;
  /// With accumulation, reduces the gradients at every call, and not only at the window's end. A
  /// rank then stores only its share of the sum, but every call to `step` is collective.
  bool reduce_each_call = false;
};

// end generated

}  // namespace fusestep
