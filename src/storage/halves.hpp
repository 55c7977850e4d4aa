// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "storage/avx2.hpp"
#include "storage/avx512.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

// Strips of floats to and from 16 bits. `Walk` is one of device/*_walk.hpp.

/// Where the walk uses the instruction `set`, leaves the function's work to its twin for that.
#if FUSESTEP_X86
#define FUSESTEP_PREFER(set, ...) \
  if constexpr (Walk::is_##set) return set::__VA_ARGS__
#else
#define FUSESTEP_PREFER(set, ...) static_assert(true)
#endif

namespace fusestep::detail {

// A float as a bf16 weight and a remainder. Ties round away from zero, so that the remainder always
// fits a signed 16-bit integer.

KOKKOS_FORCEINLINE_FUNCTION std::uint16_t rounded_half(float value) {
  return upper_half(value, 0x8000U);
}

KOKKOS_FORCEINLINE_FUNCTION std::int16_t remainder_half(float value) {
  return static_cast<std::int16_t>(bits_of(value));
}

KOKKOS_FORCEINLINE_FUNCTION float joined(std::uint16_t upper, std::int16_t lower) {
  return float_of((static_cast<std::uint32_t>(upper) << 16U) +
                  static_cast<std::uint32_t>(static_cast<std::int32_t>(lower)));
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void load_float16(const std::uint16_t* source, int n, float* values) {
  FUSESTEP_PREFER(avx512, load_float16(source, n, values));
  FUSESTEP_PREFER(avx2, load_float16(source, n, values));
  const auto bits = Walk::read(source, n);
  Walk::each(n, [&](int i) {
#if defined(__CUDA_ARCH__)
    asm("cvt.f32.f16 %0, %1;" : "=f"(values[i]) : "h"(bits[i]));
#elif defined(__HIP_DEVICE_COMPILE__)
    values[i] = static_cast<float>(__builtin_bit_cast(_Float16, bits[i]));
#else
    values[i] = widen_float16(bits[i]);
#endif
  });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void store_float16(std::uint16_t* target, int n, const float* values) {
  FUSESTEP_PREFER(avx512, store_float16(target, n, values));
  FUSESTEP_PREFER(avx2, store_float16(target, n, values));
  Walk::write(target, n, [&](int i) {
#if defined(__CUDA_ARCH__)
    std::uint16_t bits = 0;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(values[i]));
    return bits;
#elif defined(__HIP_DEVICE_COMPILE__)
    return __builtin_bit_cast(std::uint16_t, static_cast<_Float16>(values[i]));
#else
    return round_to_float16(values[i]);
#endif
  });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void load_bfloat16(const std::uint16_t* source, int n, float* values) {
  FUSESTEP_PREFER(avx2, load_bfloat16(source, n, values));
  const auto bits = Walk::read(source, n);
  Walk::each(n, [&](int i) { values[i] = widen_bfloat16(bits[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void store_bfloat16(std::uint16_t* target, int n, const float* values) {
  FUSESTEP_PREFER(avx2, store_bfloat16(target, n, values));
  Walk::write(target, n, [&](int i) { return round_to_bfloat16(values[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void store_upper_halves(std::uint16_t* target, int n,
                                                    const float* values,
                                                    const std::uint32_t* nudges) {
  FUSESTEP_PREFER(avx2, store_upper_halves(target, n, values, nudges));
  Walk::write(target, n, [&](int i) { return upper_half(values[i], nudges[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void join_halves(const std::uint16_t* upper, const std::int16_t* lower,
                                             int n, float* values) {
  FUSESTEP_PREFER(avx2, join_halves(upper, lower, n, values));
  const auto high = Walk::read(upper, n);
  const auto low = Walk::read(lower, n);
  Walk::each(n, [&](int i) { values[i] = joined(high[i], low[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void split_halves(std::uint16_t* upper, std::int16_t* lower, int n,
                                              const float* values) {
  FUSESTEP_PREFER(avx2, split_halves(upper, lower, n, values));
  Walk::write(upper, n, [&](int i) { return rounded_half(values[i]); });
  Walk::write(lower, n, [&](int i) { return remainder_half(values[i]); });
}

}  // namespace fusestep::detail
