// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Macros.hpp>

#include <cstdint>
#include <string_view>

namespace fusestep::detail {

inline constexpr std::uint64_t splitmix_increment = 0x9E3779B97F4A7C15U;

/// Scrambles 64 bits, one to one: the output of SplitMix64 in state `x`.
KOKKOS_INLINE_FUNCTION constexpr std::uint64_t scramble(std::uint64_t x) {
  x += splitmix_increment;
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

}  // namespace fusestep::detail
