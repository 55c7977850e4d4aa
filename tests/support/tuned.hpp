// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend/runtime.hpp"
#include "device/tuning.hpp"

#include <fusestep/execution.hpp>

#include <catch2/generators/catch_generators_range.hpp>

#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace fusestep::test {

/// The tuning that a test program uses in place of the library's default.
detail::Tuning& current_tuning();

/// Whether a GPU's walk can be tested: on a device, or on the host in a build made for that.
inline constexpr bool has_gpu_walk = detail::backend::has_device || detail::host_has_gpu_walk;

/// The values of Tuning::gpu_walk_team that give the default space each of its walks.
inline std::vector<int> walks() {
  if (detail::host_has_gpu_walk && !detail::backend::has_device) return {0, 1};
  return {0};
}

/// Sees a kernel as a graph would record it: its label, the bytes of its arguments, and a function
/// that launches it again with them. It returns whether the kernel is to run now.
using LaunchObserver = std::function<bool(std::string_view label, std::span<const std::byte> bytes,
                                          std::function<void()> replay)>;
detail::Tuning observed(detail::Tuning tuning, LaunchObserver observer);

/// Sets the tuning of the optimizers that are built while this object lives.
class Tuned {
 public:
  explicit Tuned(detail::Tuning tuning)
      : former_(std::exchange(current_tuning(), std::move(tuning))) {
    current_tuning().memory_is_remote |= former_.memory_is_remote;
  }
  Tuned(const Tuned&) = delete;
  Tuned& operator=(const Tuned&) = delete;
  ~Tuned() { current_tuning() = std::move(former_); }

 private:
  detail::Tuning former_;
};

/// The instruction sets that this processor can run.
inline std::vector<detail::InstructionSet> instruction_sets() {
  using enum detail::InstructionSet;
  std::vector<detail::InstructionSet> sets;
  for (const auto set : {baseline, avx2, avx512}) {
    if (set <= detail::best_instruction_set()) sets.push_back(set);
  }
  return sets;
}

using detail::backend::has_threads;
using detail::backend::with_threads;

}  // namespace fusestep::test
