// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend.hpp"

#include <cstdint>

namespace fusestep::detail {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The widest set that this processor runs.
InstructionSet best_instruction_set();

/// Intel's processors keep more requests in flight for their second-level cache than for their
/// first. AMD's are faster when they prefetch into the first.
extern const bool prefers_second_level;

/// Runs `body()` in a separate function that is compiled for the instruction set. Everything that
/// `body` calls is inlined there, and so uses that instruction set too.
template <InstructionSet instruction_set>
struct CompiledFor {
  template <class Body>
  __attribute__((noinline, FUSESTEP_FLATTEN)) static void run(const Body& body) {
    body();
  }
};

#if FUSESTEP_X86
template <>
struct CompiledFor<InstructionSet::avx2> {
  template <class Body>
  __attribute__((target(FUSESTEP_AVX2_FEATURES), noinline, FUSESTEP_FLATTEN)) static void run(
      const Body& body) {
    body();
  }
};

template <>
struct CompiledFor<InstructionSet::avx512> {
  template <class Body>
  __attribute__((target(FUSESTEP_AVX512_FEATURES), noinline, FUSESTEP_FLATTEN)) static void run(
      const Body& body) {
    body();
  }
};
#endif

/// For host code whose results are the same in every instruction set.
template <class Body>
void with_widest_vectors(const Body& body) {
#if FUSESTEP_X86
  static const InstructionSet best = best_instruction_set();
  if (best == InstructionSet::avx512) return CompiledFor<InstructionSet::avx512>::run(body);
  if (best == InstructionSet::avx2) return CompiledFor<InstructionSet::avx2>::run(body);
#endif
  CompiledFor<InstructionSet::baseline>::run(body);
}

}  // namespace fusestep::detail
