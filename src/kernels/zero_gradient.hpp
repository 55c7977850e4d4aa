// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "chunk_weights.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

template <class Real, class Walk>
FUSESTEP_FLAT_FUNCTION void write_zeros(const Walk& walk, const StridedNumbers& gradient,
                                        int count) {
  if (!gradient.exists()) return;
  walk.strips(count, [&](int offset, int n) {
    if (is_16_bit_float(gradient.type())) {
      gradient.zero<Walk, std::uint16_t>(offset, n);
    } else {
      gradient.zero<Walk, Real>(offset, n);
    }
  });
}

/// Fills one chunk of the caller's gradient with zeros, if it has one. After a walk that has read
/// them they are still in the cache, and on a GPU each thread writes only what it read itself.
///
/// A CPU numbers a crossed gradient as it lies in memory, so that needs a launch of its own, over
/// the whole tensor.
template <class Real, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void zero_gradient([[maybe_unused]] const Walk& walk,
                                               const Tables& tables, std::int64_t index) {
  if constexpr (shares_stages<Walk>) {
    SharedStages<Walk, Real>::zero_gradient(tables, index);
  } else {
    const Chunk chunk = tables.chunks[index];
    write_zeros<Real>(walk, tables.bound_gradient(chunk), chunk.count);
  }
}

}  // namespace fusestep::detail
