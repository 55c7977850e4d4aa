// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Sets a tensor's norms and trust ratio from the sums of squares of all its weights and its whole
/// direction.
KOKKOS_INLINE_FUNCTION void set_trust_ratio(const Tables& tables, std::int32_t tensor,
                                            const SquareSums& squares) {
  Progress& progress = tables.progress[tensor];
  progress.weight_norm = Kokkos::sqrt(squares.first.value());
  progress.update_norm = Kokkos::sqrt(squares.second.value());
  const bool applies = tables.tensors[tensor].uses_trust_ratio && progress.weight_norm != 0 &&
                       progress.update_norm != 0;
  progress.trust_ratio = applies ? progress.weight_norm / progress.update_norm : 1;
}

}  // namespace fusestep::detail
