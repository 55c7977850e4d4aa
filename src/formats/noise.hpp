// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hash.hpp"
#include "strides.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Where the elements of a piece lie in its whole tensor, in memory order.
struct Placement {
  std::int64_t start = 0;
  const Strides* strides = nullptr;  ///< null if they lie side by side
};

/// Random bits that depend on a key and an element's place in its whole tensor, and on nothing
/// else.
class Noise {
 public:
  Noise() = default;

  /// For the elements from `first` on, counted in the piece.
  KOKKOS_FORCEINLINE_FUNCTION Noise(std::uint64_t key, const Placement& placement,
                                    std::int64_t first)
      : strides_(placement.strides),
        first_(first),
        start_(static_cast<std::uint32_t>(key) + static_cast<std::uint32_t>(placement.start) +
               static_cast<std::uint32_t>(strides_ == nullptr ? first : 0)),
        mask_(static_cast<std::uint32_t>(key >> 32U)) {}

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_irregular() const {
    return strides_ != nullptr;
  }

  /// Gives 16 bits to each of the chunk's `n` elements from `offset` on.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void draw(int offset, int n,
                                        std::uint32_t (&bits)[Walk::strip]) const {
    const auto mix = [start = start_, mask = mask_](std::uint32_t place) {
      const std::uint32_t x = (start + place) * 0x9E3779B1U;
      return ((x ^ (x >> 15U) ^ mask) * 0x85EBCA6BU) >> 16U;
    };
    if (!Walk::takes_irregular || strides_ == nullptr) {
      return Walk::each(n, [&](int i) { bits[i] = mix(static_cast<std::uint32_t>(offset + i)); });
    }
    if constexpr (Walk::is_one_thread) {
#if !FUSESTEP_DEVICE_PASS
      list_offsets(*strides_, first_ + offset, n, bits);
#endif
    } else {
      Walk::each(n, [&](int i) { bits[i] = 0; });
      strides_->locate(first_ + offset, n, bits);
    }
    Walk::each(n, [&](int i) { bits[i] = mix(bits[i]); });
  }

 private:
  const Strides* strides_ = nullptr;
  std::int64_t first_ = 0;
  std::uint32_t start_ = 0;
  std::uint32_t mask_ = 0;
};

}  // namespace fusestep::detail
