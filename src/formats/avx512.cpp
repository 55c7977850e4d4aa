// SPDX-License-Identifier: Apache-2.0
#include "formats/avx512.hpp"

#if FUSESTEP_X86

#include "formats/coded_moments.hpp"

#include <immintrin.h>

#include <array>
#include <cstring>

#define FUSESTEP_AVX512 __attribute__((target(FUSESTEP_AVX512_FEATURES)))

namespace fusestep::detail::avx512 {
namespace {

/// The elements whose codes fill a register. Each quarter of it then holds one group.
constexpr int row = 4 * code_group;

template <bool is_signed>
FUSESTEP_AVX512 void decode_rows(const std::uint8_t* codes, const std::uint8_t* bases, int n,
                                 float* values) {
  for (int i = 0; i < n; i += code_group) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i));
    const __m512i base = _mm512_set1_epi32(*bases++ << 23);
    if constexpr (is_signed) {
      const __m512i code = _mm512_slli_epi32(_mm512_cvtepi8_epi32(bytes), 20);
      const __m512i sign_and_size =
          _mm512_and_si512(code, _mm512_set1_epi32(static_cast<int>(0x87F00000U)));
      const __mmask16 has_size = _mm512_test_epi32_mask(code, _mm512_set1_epi32(0x07F00000));
      _mm512_storeu_si512(values + i, _mm512_maskz_add_epi32(has_size, sign_and_size, base));
    } else {
      const __m512i code = _mm512_slli_epi32(_mm512_cvtepu8_epi32(bytes), 20);
      _mm512_storeu_si512(values + i, _mm512_add_epi32(code, base));
    }
  }
}

/// Picks the upper halves from two groups of floats: the first eight of each, then the last eight.
constexpr auto upper_halves_order = [] {
  std::array<std::uint16_t, 2 * code_group> order{};
  for (int place = 0; place < 2 * code_group; ++place) {
    const int element = place / 8 % 2 * code_group + place / code_group * 8 + place % 8;
    order[place] = static_cast<std::uint16_t>(2 * element + 1);
  }
  return order;
}();

/// Fills each quarter with the largest of its 16-bit numbers.
FUSESTEP_AVX512 __m512i largest_of_quarters(__m512i sizes) {
  sizes = _mm512_max_epu16(sizes, _mm512_shuffle_epi32(sizes, _MM_PERM_BADC));
  sizes = _mm512_max_epu16(sizes, _mm512_shuffle_epi32(sizes, _MM_PERM_CDAB));
  return _mm512_max_epu16(sizes, _mm512_rol_epi32(sizes, 16));
}

/// False if it met a NaN, whose code may then be wrong.
template <bool is_signed>
FUSESTEP_AVX512 bool encode_rows(std::uint8_t* codes, std::uint8_t* bases, int n,
                                 const float* values, std::uint32_t first_noise) {
  const __m512i stride = _mm512_set1_epi32(static_cast<int>(CodedMoment::noise_stride));
  const __m512i places = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  __m512i noise = _mm512_add_epi32(_mm512_set1_epi32(static_cast<int>(first_noise)),
                                   _mm512_mullo_epi32(stride, places));
  const __m512i order = _mm512_loadu_si512(upper_halves_order.data());
  const __m512i no_sign = _mm512_set1_epi16(0x7FFF);
  __mmask16 ordered = 0xFFFF;

  for (int i = 0; i < n; i += row) {
    __m512i pairs[2];
    for (int pair = 0; pair < 2; ++pair) {
      __m512 plain[2];
      __m512i nudged[2];
      for (int k = 0; k < 2; ++k) {
        plain[k] = _mm512_loadu_ps(values + i + (2 * pair + k) * code_group);
        nudged[k] = _mm512_add_epi32(_mm512_castps_si512(plain[k]), _mm512_srli_epi32(noise, 12));
        noise = _mm512_add_epi32(noise, _mm512_slli_epi32(stride, 4));
      }
      ordered &= _mm512_cmp_ps_mask(plain[0], plain[1], _CMP_ORD_Q);
      pairs[pair] = _mm512_permutex2var_epi16(nudged[0], order, nudged[1]);
    }
    // The first eight of the four groups, and the last eight.
    const __m512i halves[2]{_mm512_shuffle_i64x2(pairs[0], pairs[1], 0x44),
                            _mm512_shuffle_i64x2(pairs[0], pairs[1], 0xEE)};
    const __m512i sizes[2]{_mm512_and_si512(halves[0], no_sign),
                           _mm512_and_si512(halves[1], no_sign)};

    const __m512i largest = largest_of_quarters(_mm512_max_epu16(sizes[0], sizes[1]));
    const __m512i base = _mm512_subs_epu16(_mm512_and_si512(largest, _mm512_set1_epi16(0x7F80)),
                                           _mm512_set1_epi16(CodedMoment::span(is_signed) << 7));
    const __m128i each_base =
        _mm512_castsi512_si128(_mm512_permutexvar_epi32(_mm512_slli_epi32(places, 2), base));
    const int base_bytes = _mm_cvtsi128_si32(_mm_cvtepi32_epi8(_mm_srli_epi32(each_base, 7)));
    std::memcpy(bases + i / code_group, &base_bytes, sizeof(base_bytes));

    __m512i code = _mm512_packus_epi16(_mm512_srli_epi16(_mm512_subs_epu16(sizes[0], base), 4),
                                       _mm512_srli_epi16(_mm512_subs_epu16(sizes[1], base), 4));
    if constexpr (is_signed) {
      const __m512i with_signs = _mm512_packs_epi16(halves[0], halves[1]);
      code = _mm512_or_si512(code, _mm512_and_si512(with_signs, _mm512_set1_epi8(-0x80)));
    }
    _mm512_storeu_si512(codes + i, code);
  }
  return ordered == 0xFFFF;
}

}  // namespace

FUSESTEP_AVX512 void load_float16(const std::uint16_t* source, int n, float* values) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + i));
    _mm512_storeu_ps(values + i, _mm512_cvtph_ps(bits));
  }
  if (i < n) avx2::load_float16(source + i, n - i, values + i);
}

FUSESTEP_AVX512 void store_float16(std::uint16_t* target, int n, const float* values) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    const __m256i bits = _mm512_cvtps_ph(_mm512_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + i), bits);
  }
  if (i < n) avx2::store_float16(target + i, n - i, values + i);
}

FUSESTEP_AVX512 void decode(const CodedMoment& moment, int index, int n, float* values) {
  if (n % row != 0) return avx2::decode(moment, index, n, values);
  const auto decode_all = moment.is_signed ? &decode_rows<true> : &decode_rows<false>;
  decode_all(moment.codes + index, moment.bases + index / code_group, n, values);
}

FUSESTEP_AVX512 void encode(const CodedMoment& moment, int index, int n, const float* values,
                            std::uint32_t noise) {
  const auto encode_all = moment.is_signed ? &encode_rows<true> : &encode_rows<false>;
  if (n % row != 0 ||
      !encode_all(moment.codes + index, moment.bases + index / code_group, n, values, noise)) {
    avx2::encode(moment, index, n, values, noise);
  }
}

}  // namespace fusestep::detail::avx512

#endif
