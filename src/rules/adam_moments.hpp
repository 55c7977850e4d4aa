// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "step/tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

// The part of Adam that LAMB shares. Kingma and Ba, arXiv 1412.6980, algorithm 1.

namespace fusestep::detail {

/// 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).
template <class Settings>
KOKKOS_INLINE_FUNCTION Corrections bias_corrections(const Settings& settings, std::int64_t step) {
  if (!settings.bias_correction) return {};
  const auto t = static_cast<double>(step);
  return {.first = 1 / (1 - Kokkos::pow(settings.beta1, t)),
          .second = 1 / Kokkos::sqrt(1 - Kokkos::pow(settings.beta2, t))};
}

template <class Real>
struct AdamMoments {
  // 1 - beta is formed in double: in float, 1 - 0.999 is wrong by a part in 10^5.
  Real beta1, rest1, beta2, rest2, correction1, correction2, eps;

  template <class Settings>
  KOKKOS_FORCEINLINE_FUNCTION AdamMoments(const Settings& settings, Corrections corrections)
      : beta1(Real(settings.beta1)),
        rest1(Real(1 - settings.beta1)),
        beta2(Real(settings.beta2)),
        rest2(Real(1 - settings.beta2)),
        correction1(Real(corrections.first)),
        correction2(Real(corrections.second)),
        eps(Real(settings.eps)) {}

  KOKKOS_FORCEINLINE_FUNCTION void advance(Real gradient, Real& first, Real& second) const {
    first = beta1 * first + rest1 * gradient;
    second = beta2 * second + rest2 * gradient * gradient;
  }

  /// Epsilon is added after the bias correction and outside the root, as in PyTorch.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real direction(Real first, Real second) const {
    return first * correction1 / (Kokkos::sqrt(second) * correction2 + eps);
  }
};

}  // namespace fusestep::detail
