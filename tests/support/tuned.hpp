// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/tuning.hpp"

#include <fusestep/execution.hpp>

#include <type_traits>
#include <utility>
#include <vector>

namespace fusestep::test {

/// Sets the tuning of the optimizers that are built during its life.
class Tuned {
 public:
  explicit Tuned(detail::Tuning tuning)
      : former_(std::exchange(detail::default_tuning(), std::move(tuning))) {
    detail::default_tuning().memory_is_remote |= former_.memory_is_remote;
  }
  Tuned(const Tuned&) = delete;
  Tuned& operator=(const Tuned&) = delete;
  ~Tuned() { detail::default_tuning() = std::move(former_); }

 private:
  detail::Tuning former_;
};

/// Those that this processor runs.
inline std::vector<detail::InstructionSet> instruction_sets() {
  using enum detail::InstructionSet;
  std::vector<detail::InstructionSet> sets;
  for (const auto set : {baseline, avx2, avx512}) {
    if (set <= detail::best_instruction_set()) sets.push_back(set);
  }
  return sets;
}

#ifdef KOKKOS_ENABLE_OPENMP
inline constexpr bool has_threads = std::is_same_v<Kokkos::DefaultExecutionSpace, Kokkos::OpenMP>;
#else
inline constexpr bool has_threads = false;
#endif

/// An instance of the default execution space; of so many threads if `has_threads`.
inline Execution with_threads([[maybe_unused]] int count) {
#ifdef KOKKOS_ENABLE_OPENMP
  if (has_threads) return Kokkos::OpenMP(count);
#endif
  return Kokkos::DefaultExecutionSpace();
}

}  // namespace fusestep::test
