// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "numbers.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Elements that share one scale.
inline constexpr int code_group = 16;

/// A moment stored as one byte per element (its code) and one byte per group (its base).
///
/// A code is a small float: three bits of mantissa under an exponent that counts up from its
/// group's base. The base is chosen so that the group's largest element has the top exponent. A
/// signed moment spans 16 powers of two, and smaller values become 0. An unsigned one spans 32, the
/// same range once its root is taken, and smaller values round *up*. So a first moment is never
/// divided by a second moment that has vanished.
///
/// Rounding is random and unbiased, because with rounding to nearest a decay of 0.999 would never
/// change a code. A value that was decoded is encoded exactly, whatever the noise.
struct CodedMoment {
  std::uint8_t* codes;
  std::uint8_t* bases;
  bool is_signed;

  /// How far the top exponent lies above the base.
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

  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::uint8_t size_of_code(std::int64_t index) const {
    return codes[index] & (is_signed ? 0x7FU : 0xFFU);
  }

  /// Whether the element is too small for the scale that its group's largest has set.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION bool is_below_range(std::int64_t index) const {
    return size_of_code(index) == 0 && bases[index / code_group] > 0;
  }

  // Coding works on the upper halves of the floats, twice as many to a vector. `values` holds no
  // subnormal, and `noise` 16 random bits for each. On a CPU a strip is many groups.

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void decode(int index, int n, float* values) const {
    alignas(64) std::uint16_t halves[Walk::strip];
    spread<Walk>(bases + index / code_group, n, halves);
    const std::uint8_t* code = codes + index;
    if (is_signed) {
      Walk::each(whole_groups(n), [&](int i) { halves[i] = half_of(code[i], halves[i], true); });
    } else {
      Walk::each(whole_groups(n), [&](int i) { halves[i] = half_of(code[i], halves[i], false); });
    }
    Walk::each(n, [&](int i) { values[i] = widen_bfloat16(halves[i]); });
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void encode(int index, int n, const float* values,
                                          const std::uint32_t* noise) const {
    alignas(64) std::uint16_t halves[Walk::strip];
    Walk::each(n, [&](int i) { halves[i] = rounded(values[i], noise[i]); });
    for (int i = n; i < whole_groups(n); ++i) halves[i] = 0;

    std::uint8_t* starts = bases + index / code_group;
    for (int group = 0; group < whole_groups(n) / code_group; ++group) {
      starts[group] = base_under(largest_exponent<code_group>(halves + group * code_group));
    }
    alignas(64) std::uint16_t base[Walk::strip];
    spread<Walk>(starts, n, base);
    const std::uint16_t sign_mask = is_signed ? 0x8000 : 0;
    Walk::write(codes + index, whole_groups(n),
                [&](int i) { return code_of(halves[i], base[i], sign_mask); });
  }

  // On a GPU a strip is part of one group, and the walk's span is that group.

  template <class Walk>
  struct Fetched {
    Pack<Walk, std::uint8_t> codes;
    std::uint32_t base;
  };

  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk> fetch(int index, int n) const {
    if (!is_in_a_group(index, n)) return {};
    return {Walk::read(codes + index, Walk::strip), *base_at(index)};
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void decode_part(const Fetched<Walk>& fetched, float* values) const {
    const auto base = static_cast<std::uint16_t>(fetched.base << 7U);
    Walk::each(Walk::strip, [&](int i) {
      values[i] = widen_bfloat16(half_of(fetched.codes[i], base, is_signed));
    });
  }

  /// Returns what it has stored.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk> encode_part(const Walk& walk, int index, int n,
                                                        const float* values,
                                                        const std::uint32_t* noise) const {
    std::uint16_t halves[Walk::strip];
    Walk::each(n, [&](int i) { halves[i] = i < n ? rounded(values[i], noise[i]) : 0; });
    const std::uint8_t start =
        base_under(walk.largest_in_span(largest_exponent<Walk::strip>(halves)));
    const auto base = static_cast<std::uint16_t>(start << 7U);
    Fetched<Walk> stored{{}, start};
    Walk::each(
        n, [&](int i) { stored.codes.set(i, code_of(halves[i], base, is_signed ? 0x8000 : 0)); });
    if (is_in_a_group(index, n)) {
      Walk::write(codes + index, Walk::strip, [&](int i) { return stored.codes[i]; });
      if (index % code_group == 0) *base_at(index) = start;
    }
    return stored;
  }

 private:
  KOKKOS_FORCEINLINE_FUNCTION static int whole_groups(int n) {
    return (n + code_group - 1) & -code_group;
  }

  /// A strip past the tensor's end may still lie in the padding of its last group.
  KOKKOS_FORCEINLINE_FUNCTION static bool is_in_a_group(int index, int n) {
    return n + (index & (code_group - 1)) > 0;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::uint8_t* base_at(int index) const {
    return bases + static_cast<unsigned>(index) / code_group;
  }

  /// Rounds a number at random. The 16 bits hold its sign, its exponent, the code's three bits of
  /// mantissa, and four spare bits.
  KOKKOS_FORCEINLINE_FUNCTION static std::uint16_t rounded(float value, std::uint32_t noise) {
    return upper_half(value, noise << 4U | 8U);
  }

  template <int count>
  KOKKOS_FORCEINLINE_FUNCTION static int largest_exponent(const std::uint16_t* halves) {
    int most = 0;
    FUSESTEP_UNROLL
    for (int i = 0; i < count; ++i) most = Kokkos::max(most, halves[i] & 0x7F80);
    return most >> 7;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::uint8_t base_under(int exponent) const {
    return static_cast<std::uint8_t>(Kokkos::max(exponent - span(is_signed), 0));
  }

  // In these two, `base` is the group's exponent in its place in a bf16.

  KOKKOS_FORCEINLINE_FUNCTION static std::uint16_t half_of(std::uint8_t code, std::uint16_t base,
                                                           bool has_sign) {
    if (!has_sign) return static_cast<std::uint16_t>(base + (code << 4U));
    const auto size = static_cast<std::uint16_t>((code & 0x7FU) << 4U);
    const auto sign = static_cast<std::uint16_t>((code & 0x80U) << 8U);
    return size == 0 ? size : static_cast<std::uint16_t>((base + size) | sign);
  }

  KOKKOS_FORCEINLINE_FUNCTION static std::uint8_t code_of(std::uint16_t half, std::uint16_t base,
                                                          std::uint16_t sign_mask) {
    const auto size = static_cast<std::uint16_t>(half & 0x7FFFU);
    const auto above = static_cast<std::uint16_t>(size > base ? size - base : 0);
    const auto upper_byte = static_cast<std::uint16_t>((above << 4U) | (half & sign_mask));
    return static_cast<std::uint8_t>(upper_byte >> 8U);
  }

  /// Gives each element its group's exponent, in its place in a bf16.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void spread(const std::uint8_t* exponents, int n,
                                                 std::uint16_t* halves) {
    static_assert(Walk::is_one_thread && Walk::strip % code_group == 0);
    for (int group = 0; group < whole_groups(n) / code_group; ++group) {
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
