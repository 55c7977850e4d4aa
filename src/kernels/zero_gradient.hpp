// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "chunk_weights.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Fills one chunk of the caller's gradient with zeros, if it has one. After a walk that has read
/// them they are still in the cache, and on a GPU each thread writes only what it read itself.
template <class Real, class Walk>
FUSESTEP_FLAT_FUNCTION void write_zero_gradient(const Walk& walk, const Tables& tables,
                                                std::int64_t index) {
  const Chunk chunk = tables.chunks[index];
  const StridedNumbers gradient = tables.bound_gradient(chunk);
  if (!gradient.exists()) return;
  walk.strips(chunk.count, [&](int offset, int n) {
    if (is_16_bit_float(gradient.type())) {
      gradient.zero<Walk, std::uint16_t>(offset, n);
    } else {
      gradient.zero<Walk, Real>(offset, n);
    }
  });
}

template <class Real, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void zero_gradient([[maybe_unused]] const Walk& walk,
                                               const Tables& tables, std::int64_t index) {
  if constexpr (shares_stages<Walk>) {
    SharedStages<Walk, Real>::zero_gradient(tables, index);
  } else {
    write_zero_gradient<Real>(walk, tables, index);
  }
}

}  // namespace fusestep::detail
