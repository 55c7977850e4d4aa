// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/cpu_walk.hpp"
#include "../formats/strided_numbers.hpp"

namespace fusestep::detail {

/// Stores `earlier + gradient` in `target`, which may be `earlier`. A missing `earlier` starts a
/// window.
template <class Real, class Walk>
FUSESTEP_FLAT_FUNCTION void add_to_window(const Walk& walk, Numbers earlier,
                                          const StridedNumbers& gradient, Numbers target,
                                          int count) {
  const bool adds = earlier.data != nullptr;
  walk.strips(count, [&](int offset, int n) {
    alignas(64) Real scratch[2][Walk::strip];
    const auto fetched = gradient.fetch<Walk, Real>(offset, n);
    const auto fetched_sums = StridedNumbers(earlier).fetch_or_zero<Walk, Real>(offset, n);
    const Real* terms = gradient.widen<Walk>(fetched, offset, n, scratch[0]);
    if (!adds) return store<Walk>(target, offset, n, terms);
    Real* before = widen<Walk>(earlier.type, fetched_sums, n, scratch[1]);
    Real* sums = Walk::is_one_thread && target.data == earlier.data ? before : scratch[1];
    Walk::each(n, [&](int i) { sums[i] = before[i] + terms[i]; });
    store<Walk>(target, offset, n, sums);
  });
}

}  // namespace fusestep::detail
