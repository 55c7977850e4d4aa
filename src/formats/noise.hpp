// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hash.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Where the elements of a piece lie in its whole tensor, in memory order: runs of `run` elements,
/// the first at `start`, with `gap` elements of other ranks between them. All zero for a whole one.
struct Placement {
  std::int64_t start = 0;
  std::int64_t run = 0;
  std::int64_t gap = 0;
};

/// Random bits that depend on a key and an element's place in its whole tensor, and on nothing
/// else. It serves one chunk, so that it needs only 32-bit numbers from then on.
class Noise {
 public:
  Noise() = default;

  /// For the elements from `first` on, counted in the piece.
  KOKKOS_FORCEINLINE_FUNCTION Noise(std::uint64_t key, const Placement& placement,
                                    std::int64_t first)
      : mask_(static_cast<std::uint32_t>(key >> 32U)),
        gap_(static_cast<std::uint32_t>(placement.gap)) {
    std::int64_t place = placement.start + first;
    if (gap_ != 0) {
      constexpr std::int64_t beyond_any_chunk = std::int64_t{1} << 30U;
      const std::int64_t runs = first / placement.run;
      const std::int64_t left = (runs + 1) * placement.run - first;
      place += runs * placement.gap;
      run_ = static_cast<std::uint32_t>(Kokkos::min(placement.run, beyond_any_chunk));
      into_run_ = run_ - static_cast<std::uint32_t>(Kokkos::min(left, beyond_any_chunk));
    }
    start_ = static_cast<std::uint32_t>(key) + static_cast<std::uint32_t>(place);
  }

  /// Gives 16 bits to each of the chunk's `n` elements from `offset` on.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void draw(int offset, int n, std::uint32_t* bits) const {
    const auto mix = [start = start_, mask = mask_](std::uint32_t place) {
      const std::uint32_t x = (start + place) * 0x9E3779B1U;
      return ((x ^ (x >> 15U) ^ mask) * 0x85EBCA6BU) >> 16U;
    };
    if (gap_ == 0) {
      Walk::each(n, [&](int i) { bits[i] = mix(static_cast<std::uint32_t>(offset + i)); });
    } else {
      Walk::each(n, [&](int i) {
        const auto index = static_cast<std::uint32_t>(offset + i);
        bits[i] = mix(index + (into_run_ + index) / run_ * gap_);
      });
    }
  }

 private:
  std::uint32_t start_ = 0;
  std::uint32_t mask_ = 0;
  std::uint32_t gap_ = 0;
  std::uint32_t run_ = 1;
  std::uint32_t into_run_ = 0;
};

}  // namespace fusestep::detail
