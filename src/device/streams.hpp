// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// An address that may lie past the end of the array at `start`.
KOKKOS_FORCEINLINE_FUNCTION const void* beyond(const void* start, std::int64_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(start) +
                                       static_cast<std::uintptr_t>(bytes));
}

KOKKOS_FORCEINLINE_FUNCTION void prefetch([[maybe_unused]] const void* start,
                                          [[maybe_unused]] std::int64_t bytes) {
#if !defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
  __builtin_prefetch(beyond(start, bytes));
#endif
}

/// An array that a kernel reads in order.
struct Stream {
  const void* start;
  std::int64_t element_bytes;
};

/// The arrays of one chunk, for a CPU to fetch ahead of their use. Its own prefetcher stops at each
/// page's end, and idles while a strip is being computed.
template <int count>
struct Streams {
  Stream arrays[count];

  KOKKOS_FORCEINLINE_FUNCTION void prefetch_at(std::int64_t index) const {
    for (const Stream& array : arrays) prefetch(array.start, index * array.element_bytes);
  }
};

}  // namespace fusestep::detail
