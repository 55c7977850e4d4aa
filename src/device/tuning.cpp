// SPDX-License-Identifier: Apache-2.0
#include "device/tuning.hpp"

namespace fusestep::detail {

InstructionSet best_instruction_set() {
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__HIP_DEVICE_COMPILE__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::avx512;
  }
  // Every processor with AVX2 has F16C, which Clang cannot ask for by name.
  if (__builtin_cpu_supports("avx2")) return InstructionSet::avx2;
#endif
  return InstructionSet::baseline;
}

Tuning& default_tuning() {
  static Tuning tuning;
  return tuning;
}

}  // namespace fusestep::detail
