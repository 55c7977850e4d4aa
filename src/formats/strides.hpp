// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"

#include <fusestep/data_type.hpp>

#include <Kokkos_Macros.hpp>

#include <compare>
#include <cstdint>

namespace fusestep::detail {

/// Where an array's elements lie, when they are numbered in their tensor's order. Neighbouring axes
/// that step as one are merged, and those of one element are left out.
struct Strides {
  struct Axis {
    std::int64_t extent = 1;
    std::int64_t stride = 1;  ///< in elements; it may be negative
    double reciprocal = 1;    ///< of the extent

    auto operator<=>(const Axis&) const = default;

    /// `index / extent`. Dividing 64-bit integers would cost a GPU many registers.
    [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t quotient(std::int64_t index) const {
      const auto guess = static_cast<std::int64_t>(static_cast<double>(index) * reciprocal);
      const std::int64_t rest = index - guess * extent;
      return guess + (rest >= extent ? 1 : 0) - (rest < 0 ? 1 : 0);
    }
  };

  std::int64_t count = 1;
  Axis axes[max_rank]{};  ///< from the fastest to the slowest

  auto operator<=>(const Strides&) const = default;

  /// Adds an axis that is slower than those so far.
  void append(std::int64_t extent, std::int64_t stride);
  [[nodiscard]] bool is_dense() const { return count == 1 && axes[0].stride == 1; }
  [[nodiscard]] std::int64_t size() const;
  /// The slowest axis whose neighbours share a cache line although a faster axis has a longer
  /// stride, or 0 if there is none. See panels.hpp.
  [[nodiscard]] int crossed_axis() const;
  /// The same elements, numbered as they lie in memory.
  [[nodiscard]] Strides in_memory_order() const;

  /// How many elements after element 0 this one lies.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t offset_of(std::int64_t index) const {
    std::int64_t offset = 0;
    const Axis* axis = axes;
    FUSESTEP_NO_UNROLL
    for (const Axis* last = axes + (count - 1); axis != last; ++axis) {
      const std::int64_t outer = axis->quotient(index);
      offset += (index - outer * axis->extent) * axis->stride;
      index = outer;
    }
    return offset + index * axis->stride;
  }

  /// Fills a GPU thread's registers with the offsets of `n` elements from `first` on.
  template <class Offset, int strip>
  KOKKOS_FORCEINLINE_FUNCTION void locate(std::int64_t first, int n,
                                          Offset (&offsets)[strip]) const {
    FUSESTEP_NO_UNROLL
    for (int i = 0; i < n; ++i) {
      const auto offset = static_cast<Offset>(offset_of(first + i));
      FUSESTEP_UNROLL
      for (int k = 0; k < strip; ++k) offsets[k] = k == i ? offset : offsets[k];
    }
  }
};

// For host code. Each takes the `count` elements from `first` on; `origin` is element 0.

/// Returns them side by side: where they lie if they already are, and otherwise in `room`.
void* gather(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, void* room);
/// `values` may be what `gather` returned.
void scatter(const Strides& strides, void* origin, std::int64_t element_bytes, std::int64_t first,
             std::int64_t count, const void* values);
/// Writes the lower 32 bits of their offsets.
void list_offsets(const Strides& strides, std::int64_t first, std::int64_t count,
                  std::uint32_t* offsets);

}  // namespace fusestep::detail
