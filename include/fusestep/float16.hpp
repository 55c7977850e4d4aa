// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

// Kokkos's own half_t and bhalf_t are aliases of float in a CPU build. These two types have two
// bytes everywhere.

namespace fusestep {
namespace detail {

// The conversions select between results rather than branch, so that loops over them vectorise.

KOKKOS_FORCEINLINE_FUNCTION std::uint32_t bits_of(float value) {
  return Kokkos::bit_cast<std::uint32_t>(value);
}
KOKKOS_FORCEINLINE_FUNCTION float float_of(std::uint32_t bits) {
  return Kokkos::bit_cast<float>(bits);
}

KOKKOS_FORCEINLINE_FUNCTION float widen_float16(std::uint16_t half) {
  const std::uint32_t shifted = (half & 0x7FFFU) << 13U;
  const std::uint32_t exponent = shifted & 0x0F800000U;
  const std::uint32_t rebias = exponent == 0x0F800000U ? 224U << 23U : 112U << 23U;
  const std::uint32_t subnormal = bits_of(float_of(shifted + (113U << 23U)) - 0x1p-14F);
  return float_of(((half & 0x8000U) << 16U) | (exponent == 0 ? subnormal : shifted + rebias));
}

KOKKOS_FORCEINLINE_FUNCTION std::uint16_t round_to_float16(float value) {
  const std::uint32_t size = bits_of(value) & 0x7FFFFFFFU;
  const std::uint32_t normal = (size - (112U << 23U) + 0xFFFU + ((size >> 13U) & 1U)) >> 13U;
  // The spacing of floats above 0.5 is that of subnormal halves, so the addition does the rounding.
  const std::uint32_t subnormal = bits_of(float_of(size) + 0.5F) - bits_of(0.5F);
  const std::uint32_t finite = size < (113U << 23U) ? subnormal : normal;
  const std::uint32_t special = size > 0x7F800000U ? 0x7E00U : 0x7C00U;
  const std::uint32_t sign = (bits_of(value) >> 16U) & 0x8000U;
  return static_cast<std::uint16_t>(sign | (size < (143U << 23U) ? finite : special));
}

KOKKOS_FORCEINLINE_FUNCTION float widen_bfloat16(std::uint16_t half) {
  return float_of(static_cast<std::uint32_t>(half) << 16U);
}

/// The upper half of a float's bits after adding `nudge`, which sets the rounding. NaN stays NaN.
KOKKOS_FORCEINLINE_FUNCTION std::uint16_t upper_half(float value, std::uint32_t nudge) {
  const std::uint32_t bits = bits_of(value);
  return static_cast<std::uint16_t>((Kokkos::isnan(value) ? bits | 0x400000U : bits + nudge) >>
                                    16U);
}

KOKKOS_FORCEINLINE_FUNCTION std::uint16_t round_to_bfloat16(float value) {
  return upper_half(value, 0x7FFFU + ((bits_of(value) >> 16U) & 1U));
}

}  // namespace detail

/// An IEEE half-precision number (fp16), with two bytes on every backend. It only stores a value:
/// arithmetic is done in float.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  /// Rounds to nearest, with ties to even.
  KOKKOS_FORCEINLINE_FUNCTION explicit Float16(float value)
      : bits(detail::round_to_float16(value)) {}
  /// Converts to float, exactly.
  KOKKOS_FORCEINLINE_FUNCTION operator float() const { return detail::widen_float16(bits); }
};

/// A bfloat16 number (bf16), which is the upper two bytes of a float. It only stores a value:
/// arithmetic is done in float.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  /// Rounds to nearest, with ties to even.
  KOKKOS_FORCEINLINE_FUNCTION explicit BFloat16(float value)
      : bits(detail::round_to_bfloat16(value)) {}
  /// Converts to float, exactly.
  KOKKOS_FORCEINLINE_FUNCTION operator float() const { return detail::widen_bfloat16(bits); }
};

static_assert(sizeof(Float16) == 2 && sizeof(BFloat16) == 2);

}  // namespace fusestep
