// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "storage/numbers.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Elements that share one scale. A GPU thread holds a whole group, so threads never confer.
inline constexpr int code_group = 16;

/// A moment in one byte an element and one a group.
///
/// A code is a small float: three bits of mantissa under an exponent that counts up from its
/// group's base, which is chosen so that the group's largest element has the top exponent. A signed
/// moment spans 16 powers of two and is 0 below them. An unsigned one spans 32, the same range once
/// its root is taken, and below them rounds *up*: so no element has a first moment over a vanished
/// second.
///
/// Rounding is random and unbiased. To nearest, a decay of 0.999 would never move a code. A value
/// that was decoded is encoded exactly, whatever the noise.
struct CodedMoment {
  std::uint8_t* codes;
  std::uint8_t* bases;
  bool is_signed;

  /// 2^32 over the golden ratio: its multiples spread evenly, at one addition an element.
  static constexpr std::uint32_t noise_stride = 0x9E3779B1U;

  /// The top exponent, over the base.
  KOKKOS_INLINE_FUNCTION static constexpr int span(bool has_sign) { return has_sign ? 15 : 31; }

  KOKKOS_INLINE_FUNCTION static constexpr std::int64_t groups_of(std::int64_t count) {
    return (count + code_group - 1) / code_group;
  }

  /// The array of `groups` groups at `data`, from element `index`, a multiple of `code_group`, on.
  KOKKOS_FORCEINLINE_FUNCTION static CodedMoment at(void* data, std::int64_t groups,
                                                    std::int64_t index, bool is_signed) {
    auto* bytes = static_cast<std::uint8_t*>(data);
    return {bytes + index, bytes + groups * code_group + index / code_group, is_signed};
  }

  /// The noise for `encode` at a tensor's element `index`, from a key that is new at every step.
  KOKKOS_FORCEINLINE_FUNCTION static std::uint32_t noise_at(std::uint32_t key, std::int64_t index) {
    return key + static_cast<std::uint32_t>(index) * noise_stride;
  }

  // Both work on the upper halves of the floats, twice as many to a vector.

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void decode(int index, int n, float* values) const {
    FUSESTEP_PREFER(avx512, decode(*this, index, n, values));
    FUSESTEP_PREFER(avx2, decode(*this, index, n, values));
    alignas(64) std::uint16_t halves[Walk::strip];
    spread<Walk>(bases + index / code_group, n, halves);
    const auto code = Walk::read(codes + index, whole_groups(n));
    if (is_signed) {
      Walk::each(whole_groups(n), [&](int i) {
        const auto size = static_cast<std::uint16_t>((code[i] & 0x7FU) << 4U);
        const auto sign = static_cast<std::uint16_t>((code[i] & 0x80U) << 8U);
        halves[i] = size == 0 ? size : static_cast<std::uint16_t>((halves[i] + size) | sign);
      });
    } else {
      Walk::each(whole_groups(n),
                 [&](int i) { halves[i] += static_cast<std::uint16_t>(code[i] << 4U); });
    }
    Walk::each(n, [&](int i) { values[i] = widen_bfloat16(halves[i]); });
  }

  /// `values` holds no subnormal.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void encode(int index, int n, const float* values,
                                          std::uint32_t noise) const {
    FUSESTEP_PREFER(avx512, encode(*this, index, n, values, noise));
    FUSESTEP_PREFER(avx2, encode(*this, index, n, values, noise));
    alignas(64) std::uint16_t halves[Walk::strip];  // sign, exponent, mantissa, and four spare bits
    Walk::each(whole_groups(n), [&](int i) {
      halves[i] = i < n ? upper_half(values[i], noise_at(noise, i) >> 12U) : 0;
    });

    std::uint8_t starts[Walk::strip / code_group];
    for (int group = 0; group < groups_in<Walk>(n); ++group) {
      int most = 0;
      for (int i = 0; i < code_group; ++i) {
        most = Kokkos::max(most, halves[group * code_group + i] & 0x7F80);
      }
      starts[group] = static_cast<std::uint8_t>(Kokkos::max((most >> 7) - span(is_signed), 0));
      bases[index / code_group + group] = starts[group];
    }

    alignas(64) std::uint16_t base[Walk::strip];
    spread<Walk>(starts, n, base);
    const std::uint16_t sign_mask = is_signed ? 0x8000 : 0;
    Walk::write(codes + index, whole_groups(n), [&](int i) {
      const auto size = static_cast<std::uint16_t>(halves[i] & 0x7FFFU);
      const auto above = static_cast<std::uint16_t>(size > base[i] ? size - base[i] : 0);
      const auto upper_byte = static_cast<std::uint16_t>((above << 4U) | (halves[i] & sign_mask));
      return static_cast<std::uint8_t>(upper_byte >> 8U);
    });
  }

 private:
  KOKKOS_FORCEINLINE_FUNCTION static int whole_groups(int n) {
    return (n + code_group - 1) & -code_group;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static int groups_in(int n) {
    static_assert(Walk::strip % code_group == 0);
    return Walk::strip == code_group ? 1 : whole_groups(n) / code_group;
  }

  /// Gives each element its group's exponent, in its place in a bf16.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void spread(const std::uint8_t* exponents, int n,
                                                 std::uint16_t* halves) {
    for (int group = 0; group < groups_in<Walk>(n); ++group) {
      const auto half = static_cast<std::uint16_t>(exponents[group] << 7U);
      Walk::each(code_group, [&](int i) { halves[group * code_group + i] = half; });
    }
  }
};

/// The bytes of a moment of `count` elements. Codes are padded to whole groups; their bases follow.
inline std::int64_t moment_bytes(DataType type, std::int64_t count) {
  return type == DataType::int8 ? CodedMoment::groups_of(count) * (code_group + 1)
                                : count * size_of(type);
}

}  // namespace fusestep::detail
