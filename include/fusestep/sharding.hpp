// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/flat_storage.hpp>

#include <mpi.h>

#include <cstdint>
#include <optional>

namespace fusestep {

/// How the ranks' gradients of a replicated tensor become one.
enum class Reduction : std::uint8_t {
  mean,
  sum,
  already_reduced  ///< the caller has done it: every rank holds the same gradient
};

/// How data travels between ranks.
enum class Transport : std::uint8_t {
  pairwise,    ///< point-to-point messages, summed in a fixed order
  collectives  ///< MPI's reduce-scatter, all-to-all and all-gather
};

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
  bool hierarchical = false;      ///< with replicas: reduce within each node first
  bool broadcast_weights = true;  ///< start from rank 0's replicated weights
  Transport transport = Transport::pairwise;
  /// Whether MPI takes the execution space's memory; if not, it is staged through pinned host
  /// buffers. Unset, the MPI library is asked.
  std::optional<bool> gpu_aware_mpi{};
  /// The storage that the tensors' Views came from, if any.
  std::optional<FlatStorage> storage{};
};

}  // namespace fusestep
