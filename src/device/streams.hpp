// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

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

  KOKKOS_FORCEINLINE_FUNCTION void prefetch([[maybe_unused]] std::int64_t index) const {
#if !defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
    for (const Stream& array : arrays) {
      // As an integer, since the address may lie past the array's end.
      const auto address = reinterpret_cast<std::uintptr_t>(array.start) +
                           static_cast<std::uintptr_t>(index * array.element_bytes);
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
#endif
  }
};

}  // namespace fusestep::detail
