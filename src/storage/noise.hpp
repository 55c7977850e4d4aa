// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <string_view>

namespace fusestep::detail {

/// Scrambles 64 bits, one to one. The constants are SplitMix64's.
KOKKOS_INLINE_FUNCTION constexpr std::uint64_t scramble(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

/// Equal on every machine, unlike std::hash.
inline std::uint64_t hash_text(std::string_view text) {
  std::uint64_t hash = 0;
  for (const char letter : text) hash = scramble(hash ^ static_cast<unsigned char>(letter));
  return hash;
}

/// Where the elements of a piece lie in its whole tensor, in memory order: runs of `run` elements,
/// the first at `start`, with `gap` elements of other ranks between them. All zero for a whole one.
struct Placement {
  std::int64_t start = 0;
  std::int64_t run = 0;
  std::int64_t gap = 0;
};

/// Random bits that depend on a key and an element's place in its whole tensor, and on nothing
/// else.
struct Noise {
  std::uint64_t key;
  Placement placement;

  /// Gives 16 bits to each of the `n` elements from `index` on.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void draw(std::int64_t index, int n, std::uint32_t* bits) const {
    const auto offset = static_cast<std::uint32_t>(key);
    const auto mask = static_cast<std::uint32_t>(key >> 32U);
    const auto mix = [=](std::uint32_t place) {
      const std::uint32_t x = (place + offset) * 0x9E3779B1U;
      return ((x ^ (x >> 15U) ^ mask) * 0x85EBCA6BU) >> 16U;
    };
    if (placement.gap == 0) {
      const auto first = static_cast<std::uint32_t>(placement.start + index);
      Walk::each(n, [&](int i) { bits[i] = mix(first + static_cast<std::uint32_t>(i)); });
    } else {
      Walk::each(n, [&](int i) {
        const std::int64_t skipped = (index + i) / placement.run * placement.gap;
        bits[i] = mix(static_cast<std::uint32_t>(placement.start + index + i + skipped));
      });
    }
  }
};

}  // namespace fusestep::detail
