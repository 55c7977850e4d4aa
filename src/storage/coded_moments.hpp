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
    alignas(64) std::int16_t base[Walk::strip];
    for_each_group<Walk>(n, [&](int group) {
      spread(base, group, static_cast<std::int16_t>(bases[index / code_group + group] << 7U));
    });
    const auto code = Walk::read(codes + index, n);
    const auto fill = [&](const auto& half) {
      Walk::each(n, [&](int i) { values[i] = widen_bfloat16(half(code[i], base[i])); });
    };
    if (is_signed) {
      fill([](std::uint16_t bits, std::uint16_t start) {
        const auto size = static_cast<std::uint16_t>((bits & 0x7FU) << 4U);
        return static_cast<std::uint16_t>(size == 0 ? 0 : (size + start) | ((bits & 0x80U) << 8U));
      });
    } else {
      fill([](std::uint16_t bits, std::uint16_t start) {
        return static_cast<std::uint16_t>((bits << 4U) + start);
      });
    }
  }

  /// `values` holds no subnormal.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void encode(int index, int n, const float* values,
                                          std::uint32_t noise) const {
    alignas(64) std::int16_t rounded[Walk::strip];  // sign, exponent, mantissa, and four spare bits
    alignas(64) std::int16_t base[Walk::strip];
    Walk::each(n, [&](int i) {
      const std::uint32_t nudge = (noise + static_cast<std::uint32_t>(i) * noise_stride) >> 12U;
      rounded[i] = static_cast<std::int16_t>(i < n ? upper_half(values[i], nudge) : 0);
    });
    if constexpr (Walk::is_one_thread) {
      for (int i = n; i % code_group != 0; ++i) rounded[i] = 0;
    }

    const int span = is_signed ? 15 : 31;
    for_each_group<Walk>(n, [&](int group) {
      const int exponent =
          Walk::template largest<code_group>(rounded + group * code_group, 0x7F80) >> 7;
      const int start = exponent > span ? exponent - span : 0;
      bases[index / code_group + group] = static_cast<std::uint8_t>(start);
      spread(base, group, static_cast<std::int16_t>(start << 7));
    });

    const std::uint16_t sign_mask = is_signed ? 0x80 : 0;
    Walk::write(codes + index, n, [&](int i) {
      const auto above = static_cast<std::int16_t>((rounded[i] & 0x7FFF) - base[i]);
      const auto size = static_cast<std::uint16_t>(above < 0 ? 0 : above);
      const auto sign = static_cast<std::uint16_t>(static_cast<std::uint16_t>(rounded[i]) >> 8U);
      return static_cast<std::uint8_t>((size >> 4U) | (sign & sign_mask));
    });
  }

 private:
  /// 2^32 over the golden ratio: its multiples spread evenly, at one addition an element.
  static constexpr std::uint32_t noise_stride = 0x9E3779B1U;

  template <class Walk, class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void for_each_group(int n, const Body& body) {
    static_assert(Walk::strip % code_group == 0);
    const int groups = Walk::strip == code_group ? 1 : static_cast<int>(groups_of(n));
    for (int group = 0; group < groups; ++group) body(group);
  }

  KOKKOS_FORCEINLINE_FUNCTION static void spread(std::int16_t* all, int group, std::int16_t value) {
    for (int i = 0; i < code_group; ++i) all[group * code_group + i] = value;
  }
};

/// The bytes of a moment of `count` elements. Codes are padded to whole groups; their bases follow.
inline std::int64_t moment_bytes(DataType type, std::int64_t count) {
  return type == DataType::int8 ? CodedMoment::groups_of(count) * (code_group + 1)
                                : count * size_of(type);
}

}  // namespace fusestep::detail
