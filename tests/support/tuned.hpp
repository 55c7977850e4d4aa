// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend/runtime.hpp"
#include "device/tuning.hpp"

#include <fusestep/execution.hpp>

#include <utility>
#include <vector>

namespace fusestep::test {

/// The tuning that a test program uses in place of the library's default.
detail::Tuning& current_tuning();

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
