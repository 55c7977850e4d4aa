// SPDX-License-Identifier: Apache-2.0
#pragma once

// What the kernels that move and sum buckets share.

#include "device/launch.hpp"
#include "formats/strided_numbers.hpp"

namespace fusestep::detail {

/// The elements that one team or thread takes at a time.
inline constexpr std::int64_t tile_length = 8192;

/// A copy of Range::slice, which device code cannot call.
KOKKOS_FORCEINLINE_FUNCTION Range slice_of(Range range, std::int64_t index, std::int64_t length) {
  return {.begin = Kokkos::min(range.end, range.begin + index * length),
          .end = Kokkos::min(range.end, range.begin + (index + 1) * length)};
}

inline std::int64_t tiles_in(Range range) { return divide_up(range.size(), tile_length); }

KOKKOS_FORCEINLINE_FUNCTION Range tile_of(Range range, std::int64_t index) {
  return slice_of(range, index, tile_length);
}

template <class T, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void copy_run(const Walk& walk, const StridedNumbers& target,
                                          const StridedNumbers& source, int count) {
  walk.strips(count, [&](int offset, int n) {
    if (source.exists()) {
      copy_strip<Walk, T>(target, source, offset, n);
    } else {
      target.zero<Walk, T>(offset, n);
    }
  });
}

/// Copies `count` elements without conversion. A missing source gives zeros.
template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void copy_bits(const Walk& walk, const StridedNumbers& target,
                                           const StridedNumbers& source, int count) {
  if (target.type() == DataType::float64) {
    copy_run<double>(walk.template of<double>(), target, source, count);
  } else if (target.type() == DataType::float32) {
    copy_run<float>(walk, target, source, count);
  } else {
    copy_run<std::uint16_t>(walk.template of<std::uint16_t>(), target, source, count);
  }
}

}  // namespace fusestep::detail
