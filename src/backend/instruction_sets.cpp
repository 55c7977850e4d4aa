// SPDX-License-Identifier: Apache-2.0
#include "backend/instruction_sets.hpp"

namespace fusestep::detail {

InstructionSet best_instruction_set() {
#if FUSESTEP_X86
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C, which Clang cannot ask for by name.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
  }
#endif
  return InstructionSet::baseline;
}

const bool prefers_second_level = []() noexcept {
#if FUSESTEP_X86
  __builtin_cpu_init();
  return static_cast<bool>(__builtin_cpu_is("intel"));
#else
  return false;
#endif
}();

}  // namespace fusestep::detail
