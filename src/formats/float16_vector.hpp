// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"

#include <fusestep/float16.hpp>

#include <cstdint>
#include <cstring>

#if FUSESTEP_X86
#include <immintrin.h>
#endif

namespace fusestep::detail {

/// A register of floats from and to fp16, for which compilers do not find x86's instructions.
template <int bytes>
struct Float16Vector {
  static void widen(const void* source, float* values) {
    std::uint16_t bits[bytes / 4];
    std::memcpy(bits, source, sizeof(bits));
    for (int i = 0; i < bytes / 4; ++i) values[i] = FUSESTEP_CPU_FLOAT16(widen_float16)(bits[i]);
  }
  static void round(const float* values, void* target) {
    std::uint16_t bits[bytes / 4];
    for (int i = 0; i < bytes / 4; ++i) bits[i] = FUSESTEP_CPU_FLOAT16(round_to_float16)(values[i]);
    std::memcpy(target, bits, sizeof(bits));
  }
};

#if FUSESTEP_X86
template <>
struct Float16Vector<32> {
  __attribute__((target(FUSESTEP_AVX2_FEATURES))) static void widen(const void* source,
                                                                    float* values) {
    _mm256_storeu_ps(values, _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source))));
  }
  __attribute__((target(FUSESTEP_AVX2_FEATURES))) static void round(const float* values,
                                                                    void* target) {
    _mm_storeu_si128(static_cast<__m128i*>(target),
                     _mm256_cvtps_ph(_mm256_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct Float16Vector<64> {
  __attribute__((target(FUSESTEP_AVX512_FEATURES))) static void widen(const void* source,
                                                                      float* values) {
    _mm512_storeu_ps(values,
                     _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source))));
  }
  __attribute__((target(FUSESTEP_AVX512_FEATURES))) static void round(const float* values,
                                                                      void* target) {
    _mm256_storeu_si256(static_cast<__m256i*>(target),
                        _mm512_cvtps_ph(_mm512_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif

}  // namespace fusestep::detail
