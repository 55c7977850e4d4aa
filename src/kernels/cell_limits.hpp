// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/strided_numbers.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Whether a step factor of these bits is 0, of either sign.
KOKKOS_FORCEINLINE_FUNCTION bool freezes(std::uint64_t bits, DataType type) {
  return bits << (64 - 8 * size_of(type) + (is_integer(type) ? 0 : 1)) == 0;
}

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
    step_factor.load_integers<Walk>(index, n, scratch);
    if (factor_is_logical) Walk::each(n, [&](int i) { scratch[i] = scratch[i] != 0 ? 1 : 0; });
    return scratch;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_frozen(std::int64_t index) const {
    return freezes(step_factor.bits_at(index), step_factor.type());
  }

  /// Returns the values with 0 in every frozen cell, whatever that holds. `result` may be `values`.
  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION const Real* without_frozen(const Real* values, std::int64_t index,
                                                         int n, Real* result) const {
    alignas(64) Real scratch[Walk::strip];
    const Real* all = factors<Walk>(index, n, scratch);
    Walk::each(n, [&](int i) { result[i] = all[i] == 0 ? Real(0) : values[i]; });
    return result;
  }
};

KOKKOS_FORCEINLINE_FUNCTION bool can_freeze(const CellLimits* limits) {
  return limits != nullptr && limits->step_factor.exists();
}

}  // namespace fusestep::detail
