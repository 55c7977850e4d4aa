// SPDX-License-Identifier: Apache-2.0
#include "formats/avx2.hpp"

#if FUSESTEP_X86

#include "formats/streams.hpp"

#include <fusestep/float16.hpp>

#include <immintrin.h>

#define FUSESTEP_AVX2 __attribute__((target(FUSESTEP_AVX2_FEATURES ",fma")))

namespace fusestep::detail::avx2 {
namespace {

FUSESTEP_AVX2 __m256i load(const void* source) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

FUSESTEP_AVX2 void store(void* target, __m256i bits) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), bits);
}

/// Packing and unpacking stay within each half of a register; this swap puts the order right.
FUSESTEP_AVX2 __m256i swap_middle(__m256i bits) { return _mm256_permute4x64_epi64(bits, 0xD8); }

/// Stores sixteen floats, given their upper and lower halves after `swap_middle`.
FUSESTEP_AVX2 void store_joined(float* values, __m256i upper, __m256i lower) {
  store(values, _mm256_unpacklo_epi16(lower, upper));
  store(values + 8, _mm256_unpackhi_epi16(lower, upper));
}

FUSESTEP_AVX2 __m256i upper_halves(__m256i first, __m256i second) {
  return swap_middle(
      _mm256_packus_epi32(_mm256_srli_epi32(first, 16), _mm256_srli_epi32(second, 16)));
}

/// Whether sixteen floats follow, none of them NaN. From a NaN on, the portable code takes over.
FUSESTEP_AVX2 bool has_plain_row(const float* values, int i, int n) {
  if (i + 16 > n) return false;
  const __m256 unordered =
      _mm256_cmp_ps(_mm256_loadu_ps(values + i), _mm256_loadu_ps(values + i + 8), _CMP_UNORD_Q);
  return _mm256_movemask_ps(unordered) == 0;
}

FUSESTEP_AVX2 __m256i nudged_to_even(__m256i bits) {
  const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  return _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), is_odd);
}

/// The square of a float is exact in double, so fusing it with the addition changes no bit.
FUSESTEP_AVX2 __m256d plus_squares(__m256d sums, const float* values) {
  const __m256d wide = _mm256_cvtps_pd(_mm_loadu_ps(values));
  return _mm256_fmadd_pd(wide, wide, sums);
}

}  // namespace

FUSESTEP_AVX2 void load_float16(const std::uint16_t* source, int n, float* values) {
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i));
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(bits));
  }
  for (; i < n; ++i) values[i] = widen_float16(source[i]);
}

FUSESTEP_AVX2 void store_float16(std::uint16_t* target, int n, const float* values) {
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i bits = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target + i), bits);
  }
  for (; i < n; ++i) target[i] = round_to_float16(values[i]);
}

FUSESTEP_AVX2 void load_bfloat16(const std::uint16_t* source, int n, float* values) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    store_joined(values + i, swap_middle(load(source + i)), _mm256_setzero_si256());
  }
  for (; i < n; ++i) values[i] = widen_bfloat16(source[i]);
}

FUSESTEP_AVX2 void store_bfloat16(std::uint16_t* target, int n, const float* values) {
  int i = 0;
  for (; has_plain_row(values, i, n); i += 16) {
    store(target + i,
          upper_halves(nudged_to_even(load(values + i)), nudged_to_even(load(values + i + 8))));
  }
  for (; i < n; ++i) target[i] = round_to_bfloat16(values[i]);
}

FUSESTEP_AVX2 void add_squares(double* lanes, int n, const float* values, const void* ahead,
                               std::int64_t ahead_bytes) {
  __m256d sums[4];
  for (int k = 0; k < 4; ++k) sums[k] = _mm256_loadu_pd(lanes + 4 * k);
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    if (ahead != nullptr) prefetch(ahead, i * ahead_bytes);
    for (int k = 0; k < 4; ++k) sums[k] = plus_squares(sums[k], values + i + 4 * k);
  }
  for (int k = 0; k < 4; ++k) _mm256_storeu_pd(lanes + 4 * k, sums[k]);
  for (; i < n; ++i) lanes[i % 16] += static_cast<double>(values[i]) * values[i];
}

}  // namespace fusestep::detail::avx2

#endif
