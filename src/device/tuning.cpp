// SPDX-License-Identifier: Apache-2.0
#include "device/tuning.hpp"

#include "backend/backend.hpp"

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

[[gnu::weak]] Tuning default_tuning() { return {}; }

}  // namespace fusestep::detail
