// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"

#include <Kokkos_Macros.hpp>

#include <cstdint>

namespace fusestep::detail {

/// An address that may lie past the end of the array at `start`.
KOKKOS_FORCEINLINE_FUNCTION const void* beyond(const void* start, std::int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(start) +
                                       static_cast<std::uintptr_t>(bytes));
}

/// The values are the locality argument of `__builtin_prefetch`.
enum class Cache : std::uint8_t { first_level = 3, second_level = 2 };

template <Cache cache = Cache::first_level>
KOKKOS_FORCEINLINE_FUNCTION void prefetch([[maybe_unused]] const void* start,
                                          [[maybe_unused]] std::int64_t bytes) {
#if !FUSESTEP_DEVICE_PASS
  __builtin_prefetch(beyond(start, bytes), 0, static_cast<int>(cache));
#endif
}

/// The most elements that a CPU takes through the stages of a kernel at once.
inline constexpr int longest_strip = 512;

/// An array that a kernel reads in order.
struct Feed {
  const void* start;
  std::int64_t element_bytes;

  /// Stands for an array with strides, or for other work that a GPU's fastest loop leaves out.
  KOKKOS_FORCEINLINE_FUNCTION static Feed irregular() { return {nullptr, 0}; }

  /// For an array that a CPU reads a whole strip at a time, before the loop that prefetches.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feed a_strip_on() const {
    return {beyond(start, longest_strip * element_bytes), element_bytes};
  }
};

/// The arrays of one chunk, which a CPU prefetches in software. The hardware prefetcher stops at
/// each page's end, and idles while a strip is being computed.
template <int count>
struct Feeds {
  Feed arrays[count];

  template <Cache cache>
  KOKKOS_FORCEINLINE_FUNCTION void prefetch_at(std::int64_t index) const {
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k)
      prefetch<cache>(arrays[k].start, index * arrays[k].element_bytes);
  }
};

}  // namespace fusestep::detail
