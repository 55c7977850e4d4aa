// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace fusestep::detail {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The widest set that this processor runs.
InstructionSet best_instruction_set();

/// Sees each kernel as a graph would record it: its label, the bytes of its arguments, and a
/// function that launches it again with them.
using LaunchObserver = std::function<void(std::string_view label, std::span<const std::byte> bytes,
                                          std::function<void()> replay)>;

/// Choices that are not the user's to make. Tests change them, to reach with tiny tensors on a CPU
/// what otherwise takes huge ones or a GPU.
struct Tuning {
  /// Elements in a block: the unit of work, of partial sums and of shards.
  std::int64_t block = 8192;
  InstructionSet instruction_set = best_instruction_set();
  /// Above 0, a host space walks chunks as a GPU does, in teams of this size.
  int gpu_walk_team = 0;
  /// Elements in a message of `pairwise` and `collectives` at most. The other transports' buckets
  /// hold from one to sixteen times as many.
  std::int64_t bucket = std::int64_t{1} << 18;
  /// Treat a host space's memory as a GPU's: host code and MPI reach it only through copies.
  bool memory_is_remote = false;
  LaunchObserver observer{};
  /// Stands in for the capture of a graph. While it returns true, kernels only reach the observer.
  std::function<bool()> is_capturing{};
  /// Terms in a node of the tree that adds up the blocks' sums.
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
