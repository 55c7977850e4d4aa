// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"
#include "float16_vector.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

// Strips of floats to and from 16 bits. `Walk` is one of device/*_walk.hpp.

namespace fusestep::detail {

template <class Walk, class T>
using Pack = typename Walk::template Pack<T>;

/// A GPU thread's strip of an array whose elements do not lie side by side.
template <class T, int strip>
struct Scattered {
  T* origin;
  std::int64_t offsets[strip];
};

// Walk::write, for either kind of target.

template <class Walk, class T, class Value>
FUSESTEP_FLAT_FUNCTION void write_to(T* target, int n, const Value& value) {
  Walk::write(target, n, value);
}

template <class Walk, class T, int strip, class Value>
KOKKOS_FORCEINLINE_FUNCTION void write_to(const Scattered<T, strip>& target, int n,
                                          const Value& value) {
  Walk::each(n, [&](int i) {
    if (i < n) target.origin[target.offsets[i]] = value(i);
  });
}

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
KOKKOS_FORCEINLINE_FUNCTION void load_float16(const Pack<Walk, std::uint16_t>& bits, int n,
                                              float* values) {
#if FUSESTEP_DEVICE_PASS
  using backend::widen_float16;
#else
  if constexpr (Walk::has_float16) {
    constexpr int lanes = Walk::vector_bytes / 4;
    int i = 0;
    for (; i + lanes <= n; i += lanes)
      Float16Vector<Walk::vector_bytes>::widen(bits + i, values + i);
    for (; i < n; ++i) values[i] = widen_float16(bits[i]);
    return;
  }
#endif
  Walk::each(n, [&](int i) { values[i] = widen_float16(bits[i]); });
}

template <class Walk, class Target>
KOKKOS_FORCEINLINE_FUNCTION void store_float16(Target target, int n, const float* values) {
#if FUSESTEP_DEVICE_PASS
  using backend::round_to_float16;
#else
  if constexpr (Walk::has_float16) {
    constexpr int lanes = Walk::vector_bytes / 4;
    int i = 0;
    for (; i + lanes <= n; i += lanes)
      Float16Vector<Walk::vector_bytes>::round(values + i, target + i);
    for (; i < n; ++i) target[i] = round_to_float16(values[i]);
    return;
  }
#endif
  write_to<Walk>(target, n, [&](int i) { return round_to_float16(values[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void load_bfloat16(const Pack<Walk, std::uint16_t>& bits, int n,
                                               float* values) {
  Walk::each(n, [&](int i) { values[i] = widen_bfloat16(bits[i]); });
}

template <class Walk, class Target>
KOKKOS_FORCEINLINE_FUNCTION void store_bfloat16(Target target, int n, const float* values) {
  write_to<Walk>(target, n, [&](int i) { return round_to_bfloat16(values[i]); });
}

template <class Walk, class Target>
KOKKOS_FORCEINLINE_FUNCTION void store_upper_halves(Target target, int n, const float* values,
                                                    const std::uint32_t* nudges) {
  write_to<Walk>(target, n, [&](int i) { return upper_half(values[i], nudges[i]); });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void join_halves(const Pack<Walk, std::uint16_t>& upper,
                                             const Pack<Walk, std::int16_t>& lower, int n,
                                             float* values) {
  Walk::each(n, [&](int i) { values[i] = joined(upper[i], lower[i]); });
}

template <class Walk, class Target>
KOKKOS_FORCEINLINE_FUNCTION void split_halves(Target upper, std::int16_t* lower, int n,
                                              const float* values) {
  write_to<Walk>(upper, n, [&](int i) { return rounded_half(values[i]); });
  Walk::write(lower, n, [&](int i) { return remainder_half(values[i]); });
}

}  // namespace fusestep::detail
