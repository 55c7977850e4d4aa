// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/strided_numbers.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Whether `test(i)` holds for any of a strip's `n` elements.
template <class Walk, class Test>
FUSESTEP_FLAT_FUNCTION bool holds_anywhere(int n, const Test& test) {
  int found = 0;
  if constexpr (Walk::is_one_thread) {
    for (int i = 0; i < n; ++i) found |= int{test(i)};
  } else {
    Walk::each(n, [&](int i) { found |= int{i < n && test(i)}; });
  }
  return found != 0;
}

/// Many threads may do so at once. Not every GPU has atomic operations on the host's memory.
KOKKOS_FORCEINLINE_FUNCTION void raise_flag(volatile std::int32_t* flag) { *flag = 1; }

/// Where the limits of a strip's cells are.
template <class Real>
struct StripLimits {
  const Real* factors;
  const Real* lower;
  const Real* upper;
};

/// The caller's arrays that limit each cell's step. Any of them may be missing.
struct CellLimits {
  StridedNumbers bounds[2];  ///< the lower and the upper
  StridedNumbers step_factor;
  bool factor_is_logical = false;  ///< any integer but 0 stands for 1
  /// In the host's memory, if there are both bounds. Kernels set it if the lower is above the
  /// upper.
  std::int32_t* are_crossed = nullptr;

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION const Real* factors(std::int64_t index, int n, Real* scratch) const {
    if (!is_integer(step_factor.type())) return step_factor.load<Walk>(index, n, scratch);
    step_factor.load_integers<Walk>(index, n, factor_is_logical, scratch);
    return scratch;
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void report_crossed(const StripLimits<Real> strip, int n) const {
    const auto is_crossed = [&](int i) {
      return (strip.lower[i] > strip.upper[i]) & (strip.factors[i] != 0);
    };
    if (holds_anywhere<Walk>(n, is_crossed)) raise_flag(are_crossed);
  }

  /// Returns the values with 0 in every frozen cell, whatever that holds. `result` may be `values`.
  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION const Real* without_frozen(const Real* values, std::int64_t index,
                                                         int n, Real* result) const {
    alignas(64) Real scratch[Walk::strip];
    const Real* all = factors<Walk>(index, n, scratch);
    const Feed ahead = step_factor.from(index).feed_if_dense();
    Walk::template each<Real>(n, Feeds<1>{{ahead.a_strip_on()}}, 0, [&](int i) {
      const Real value = values[i];
      result[i] = all[i] == 0 ? Real(0) : value;
    });
    return result;
  }
};

KOKKOS_FORCEINLINE_FUNCTION bool can_freeze(const CellLimits* limits) {
  return limits != nullptr && limits->step_factor.exists();
}

}  // namespace fusestep::detail
