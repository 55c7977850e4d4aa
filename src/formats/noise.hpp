// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hash.hpp"
#include "strides.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Where the elements of this rank's block lie in an array of the whole tensor.
struct Placement {
  std::int64_t start = 0;
  const Strides* strides = nullptr;  ///< null if they lie side by side

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t of(std::int64_t element) const {
    return start + (strides == nullptr ? element : strides->offset_of(element));
  }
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

  // The multiples of these odd numbers spread evenly. Both are near 2^n over the golden ratio.
  static constexpr std::uint32_t weight_stride = 0x9E3779B1U;
  static constexpr std::uint16_t moment_stride = 0x9E37U;

  /// The key plus the place in the whole tensor of the chunk's element `offset`. It is not valid if
  /// the noise is irregular.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::uint32_t keyed_place(int offset) const {
    return start_ + static_cast<std::uint32_t>(offset);
  }

  /// Hashes keyed places that were multiplied by `weight_stride`. The upper half of each word then
  /// holds the random bits for one weight.
  template <class Words>
  KOKKOS_FORCEINLINE_FUNCTION void mix(Words& words) const {
    words = (words ^ (words >> 15U) ^ mask_) * 0x85EBCA6BU;
  }

  /// The random bits for an element's moments. They need no hash, since the key is new at every
  /// step. All moments of an element share them, so their rounding errors partly cancel in a
  /// quotient.
  KOKKOS_FORCEINLINE_FUNCTION static std::uint16_t moment_bits(std::uint32_t keyed_place) {
    return static_cast<std::uint16_t>(keyed_place * moment_stride);
  }

  // These give 16 bits to each of the chunk's `n` elements from `offset` on.

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void draw_for_weights(int offset, int n,
                                                    std::uint32_t (&bits)[Walk::strip]) const {
    draw<Walk>(offset, n, bits, [noise = *this](std::uint32_t place) {
      std::uint32_t word = place * weight_stride;
      noise.mix(word);
      return word >> 16U;
    });
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void draw_for_moments(int offset, int n,
                                                    std::uint32_t (&bits)[Walk::strip]) const {
    draw<Walk>(offset, n, bits, [](std::uint32_t place) { return moment_bits(place); });
  }

 private:
  template <class Walk, class BitsAt>
  FUSESTEP_FLAT_FUNCTION void draw(int offset, int n, std::uint32_t (&bits)[Walk::strip],
                                   const BitsAt& bits_at) const {
    const std::uint32_t start = start_;
    if (!Walk::takes_irregular || strides_ == nullptr) {
      return Walk::each(
          n, [&](int i) { bits[i] = bits_at(start + static_cast<std::uint32_t>(offset + i)); });
    }
    if constexpr (Walk::is_one_thread) {
#if !FUSESTEP_DEVICE_PASS
      list_offsets(*strides_, first_ + offset, n, bits);
#endif
    } else {
      Walk::each(n, [&](int i) { bits[i] = 0; });
      strides_->locate(first_ + offset, n, bits);
    }
    Walk::each(n, [&](int i) { bits[i] = bits_at(start + bits[i]); });
  }

  const Strides* strides_ = nullptr;
  std::int64_t first_ = 0;
  std::uint32_t start_ = 0;
  std::uint32_t mask_ = 0;
};

}  // namespace fusestep::detail
