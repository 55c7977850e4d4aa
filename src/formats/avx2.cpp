// SPDX-License-Identifier: Apache-2.0
#include "formats/avx2.hpp"

#if FUSESTEP_X86

#include "formats/coded_moments.hpp"
#include "formats/halves.hpp"

#include <immintrin.h>

#define FUSESTEP_AVX2 __attribute__((target(FUSESTEP_AVX2_FEATURES ",fma")))

namespace fusestep::detail::avx2 {
namespace {

/// Plain loops for the portable code, with room for the longest strip that may come here.
struct PortableWalk {
  static constexpr bool is_one_thread = true;
  static constexpr bool is_avx2 = false;
  static constexpr bool is_avx512 = false;
  static constexpr int strip = longest_strip;

  template <class Body>
  static void each(int n, const Body& body) {
    FUSESTEP_VECTORISE
    for (int i = 0; i < n; ++i) body(i);
  }
  template <class T, class Value>
  static void write(T* target, int n, const Value& value) {
    each(n, [&](int i) { target[i] = value(i); });
  }
};

FUSESTEP_AVX2 __m256i load(const void* source) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

FUSESTEP_AVX2 void store(void* target, __m256i bits) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), bits);
}

/// Packing and unpacking stay within each half of a register; this swap puts the order right.
FUSESTEP_AVX2 __m256i swap_middle(__m256i bits) { return _mm256_permute4x64_epi64(bits, 0xD8); }

/// Sixteen floats from halves that went through `swap_middle`.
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

template <bool is_signed>
FUSESTEP_AVX2 void decode_groups(const std::uint8_t* codes, const std::uint8_t* bases, int groups,
                                 float* values) {
  // Each code goes to the upper byte of 16 bits, in the order that `store_joined` takes.
  const __m256i places = _mm256_setr_epi16(0x080, 0x180, 0x280, 0x380, 0x880, 0x980, 0xA80, 0xB80,
                                           0x480, 0x580, 0x680, 0x780, 0xC80, 0xD80, 0xE80, 0xF80);
  const __m256i zero = _mm256_setzero_si256();
  for (int group = 0; group < groups; ++group, codes += code_group, values += code_group) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    const __m256i code = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), places);
    const __m256i base = _mm256_srli_epi16(
        _mm256_slli_epi16(_mm256_set1_epi8(static_cast<char>(bases[group])), 8), 1);
    if constexpr (is_signed) {
      const __m256i size = _mm256_srli_epi16(_mm256_add_epi16(code, code), 5);
      const __m256i sign = _mm256_andnot_si256(_mm256_set1_epi16(0x7FFF), code);
      const __m256i half = _mm256_or_si256(_mm256_add_epi16(base, size), sign);
      store_joined(values, _mm256_sign_epi16(half, size), zero);  // 0 where the size is
    } else {
      store_joined(values, _mm256_add_epi16(base, _mm256_srli_epi16(code, 4)), zero);
    }
  }
}

/// False if it met a NaN, whose code may then be wrong.
template <bool is_signed>
FUSESTEP_AVX2 bool encode_groups(std::uint8_t* codes, std::uint8_t* bases, int groups,
                                 const float* values, std::uint32_t first_noise) {
  const __m256i stride = _mm256_set1_epi32(static_cast<int>(CodedMoment::noise_stride));
  __m256i noise =
      _mm256_add_epi32(_mm256_set1_epi32(static_cast<int>(first_noise)),
                       _mm256_mullo_epi32(stride, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
  const __m256i exponents = _mm256_set1_epi16(0x7F80);
  const __m128i highest_base = _mm_set1_epi16(0x7F80 - (CodedMoment::span(is_signed) << 7));
  __m256 unordered = _mm256_setzero_ps();

  for (int group = 0; group < groups; ++group, codes += code_group, values += code_group) {
    unordered = _mm256_or_ps(unordered, _mm256_cmp_ps(_mm256_loadu_ps(values),
                                                      _mm256_loadu_ps(values + 8), _CMP_UNORD_Q));
    __m256i nudged[2];
    for (int k = 0; k < 2; ++k) {
      nudged[k] = _mm256_add_epi32(load(values + 8 * k), _mm256_srli_epi32(noise, 12));
      noise = _mm256_add_epi32(noise, _mm256_slli_epi32(stride, 3));
    }
    const __m256i halves =
        _mm256_packus_epi32(_mm256_srli_epi32(nudged[0], 16), _mm256_srli_epi32(nudged[1], 16));

    // The instruction that searches a vector looks for the least, so the exponents are flipped.
    const __m256i flipped = _mm256_andnot_si256(halves, exponents);
    const __m128i base = _mm_subs_epu16(
        highest_base, _mm_minpos_epu16(_mm_min_epu16(_mm256_castsi256_si128(flipped),
                                                     _mm256_extracti128_si256(flipped, 1))));
    bases[group] = static_cast<std::uint8_t>(_mm_cvtsi128_si32(base) >> 7);

    const __m256i size = _mm256_and_si256(halves, _mm256_set1_epi16(0x7FFF));
    __m256i code = _mm256_srli_epi16(_mm256_subs_epu16(size, _mm256_broadcastw_epi16(base)), 4);
    if constexpr (is_signed) {
      code = _mm256_or_si256(code, _mm256_srli_epi16(_mm256_xor_si256(halves, size), 8));
    }
    const __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(code), _mm256_extracti128_si256(code, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(codes), _mm_shuffle_epi32(bytes, 0xD8));
  }
  return _mm256_movemask_ps(unordered) == 0;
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

FUSESTEP_AVX2 void store_upper_halves(std::uint16_t* target, int n, const float* values,
                                      const std::uint32_t* nudges) {
  int i = 0;
  for (; has_plain_row(values, i, n); i += 16) {
    store(target + i, upper_halves(_mm256_add_epi32(load(values + i), load(nudges + i)),
                                   _mm256_add_epi32(load(values + i + 8), load(nudges + i + 8))));
  }
  for (; i < n; ++i) target[i] = upper_half(values[i], nudges[i]);
}

FUSESTEP_AVX2 void join_halves(const std::uint16_t* upper, const std::int16_t* lower, int n,
                               float* values) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    const __m256i low = swap_middle(load(lower + i));
    const __m256i borrow = _mm256_srai_epi16(low, 15);
    store_joined(values + i, _mm256_add_epi16(swap_middle(load(upper + i)), borrow), low);
  }
  for (; i < n; ++i) values[i] = joined(upper[i], lower[i]);
}

FUSESTEP_AVX2 void split_halves(std::uint16_t* upper, std::int16_t* lower, int n,
                                const float* values) {
  const __m256i lower_then_upper = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  int i = 0;
  for (; has_plain_row(values, i, n); i += 16) {
    const __m256i first = _mm256_shuffle_epi8(load(values + i), lower_then_upper);
    const __m256i second = _mm256_shuffle_epi8(load(values + i + 8), lower_then_upper);
    const __m256i low = swap_middle(_mm256_unpacklo_epi64(first, second));
    const __m256i high = swap_middle(_mm256_unpackhi_epi64(first, second));
    store(lower + i, low);
    store(upper + i, _mm256_sub_epi16(high, _mm256_srai_epi16(low, 15)));
  }
  for (; i < n; ++i) {
    upper[i] = rounded_half(values[i]);
    lower[i] = remainder_half(values[i]);
  }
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

FUSESTEP_AVX2 void decode(const CodedMoment& moment, int index, int n, float* values) {
  if (n % code_group != 0) return moment.decode<PortableWalk>(index, n, values);
  const std::uint8_t* codes = moment.codes + index;
  const std::uint8_t* bases = moment.bases + index / code_group;
  if (moment.is_signed) return decode_groups<true>(codes, bases, n / code_group, values);
  decode_groups<false>(codes, bases, n / code_group, values);
}

FUSESTEP_AVX2 void encode(const CodedMoment& moment, int index, int n, const float* values,
                          std::uint32_t noise) {
  const auto encode_all = moment.is_signed ? &encode_groups<true> : &encode_groups<false>;
  if (n % code_group != 0 || !encode_all(moment.codes + index, moment.bases + index / code_group,
                                         n / code_group, values, noise)) {
    moment.encode<PortableWalk>(index, n, values, noise);
  }
}

}  // namespace fusestep::detail::avx2

#endif
