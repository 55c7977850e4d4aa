// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/instruction_sets.hpp"

#include <cstdint>
#include <functional>

namespace fusestep::detail {

/// Whether a host space can walk chunks as a GPU does. That more than doubles the code of every
/// rule, so only builds that are made for checking ask for it.
#ifdef FUSESTEP_GPU_WALK_ON_HOST
inline constexpr bool host_has_gpu_walk = true;
#else
inline constexpr bool host_has_gpu_walk = false;
#endif

class Device;
struct Launch;

/// Choices that are not the user's to make. Tests change them, to reach with tiny tensors on a CPU
/// what otherwise takes huge ones or a GPU.
struct Tuning {
  /// Elements in a chunk: the unit of work, of partial sums and of shards.
  std::int64_t chunk_size = 8192;
  InstructionSet instruction_set = best_instruction_set();
  /// With `host_has_gpu_walk`: above 0, a host space walks as a GPU does, in teams of this size.
  int gpu_walk_team = 0;
  /// The least capacity of a bucket in the tree, in elements. All other capacities are multiples.
  std::int64_t bucket = std::int64_t{1} << 18;
  /// Treat a host space's memory as a GPU's: host code and MPI reach it only through copies.
  bool memory_is_remote = false;
  /// If set, this is given each launch, in place of `run`.
  std::function<void(const Device&, const Launch&)> launcher{};
  /// Stands in for the question whether a graph is being captured.
  std::function<bool()> is_capturing{};
  /// Terms in a node of the tree that adds up the chunks' sums.
  std::int64_t fan_in = 1024;
  /// If set, this replaces the machine's real layout: ranks for which it returns the same number
  /// share a node.
  std::function<int(int rank)> node_of_rank{};
  /// How long an optimizer that is being destroyed waits for a transfer of weights that makes no
  /// progress.
  std::int64_t patience_ms = 30'000;
};

/// What a new optimizer or a stateless call uses. It is a weak symbol, which test programs replace.
Tuning default_tuning();

}  // namespace fusestep::detail
