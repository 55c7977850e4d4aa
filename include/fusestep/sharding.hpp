// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/flat_storage.hpp>
#include <fusestep/options.hpp>

#include <mpi.h>

#include <optional>

namespace fusestep {

/// Makes an optimizer data-parallel: each rank keeps and updates its share of the state.
struct Sharding {
  /// For `ranks_per_node`: the ranks that share a machine's memory.
  static constexpr int from_machine = -1;

  MPI_Comm comm = MPI_COMM_NULL;  ///< duplicated, so the caller's messages are never disturbed
  Reduction reduction = Reduction::mean;
  /// Clip each rank's own gradient, and not the reduced one. All tensors must be replicated.
  bool clip_before_reduction = false;
  /// Each so many consecutive ranks hold one replica of the state. 0 shards over all ranks.
  int ranks_per_node = 0;
  /// With replicas, `pairwise` and `collectives` reduce within each node first. The others always
  /// do.
  bool hierarchical = false;
  bool broadcast_weights = true;  ///< start from rank 0's replicated weights
  Transport transport = Transport::automatic;
  /// Whether MPI takes the execution space's memory; if not, it is staged through pinned host
  /// buffers. Unset, the MPI library is asked.
  std::optional<bool> gpu_aware_mpi{};
  /// The storage that the tensors' Views came from, if any.
  std::optional<FlatStorage> storage{};
  /// Gradients and weights travel while the caller computes: see Optimizer::gradients_ready and
  /// wait_for_weights. Needs MPI_THREAD_MULTIPLE.
  bool overlap = false;
  /// Reduce each call of an accumulation window at once. A rank then keeps only its shard of the
  /// window, and every step is collective.
  bool reduce_each_call = false;
};

}  // namespace fusestep
