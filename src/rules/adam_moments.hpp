// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "step/tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

// The part of Adam that LAMB shares. Kingma and Ba, arXiv 1412.6980, algorithm 1.

namespace fusestep::detail {

/// sqrt(c2) / c1 and sqrt(c2), for c = 1 - beta^t.
template <class Settings>
KOKKOS_INLINE_FUNCTION Corrections bias_corrections(const Settings& settings, std::int64_t step) {
  if (!settings.bias_correction) return {};
  const auto t = static_cast<double>(step);
  const double root = Kokkos::sqrt(1 - Kokkos::pow(settings.beta2, t));
  return {.first = root / (1 - Kokkos::pow(settings.beta1, t)), .second = root};
}

template <class Real>
struct AdamMoments {
  // 1 - beta is formed in double: in float, 1 - 0.999 is wrong by a part in 10^5.
  Real beta1, rest1, beta2, rest2, eps;

  template <class Settings>
  KOKKOS_FORCEINLINE_FUNCTION AdamMoments(const Settings& settings, Corrections corrections)
      : beta1(Real(settings.beta1)),
        rest1(Real(1 - settings.beta1)),
        beta2(Real(settings.beta2)),
        rest2(Real(1 - settings.beta2)),
        eps(Real(settings.eps * corrections.second)) {}

  KOKKOS_FORCEINLINE_FUNCTION void advance(Real gradient, Real& first, Real& second) const {
    first = beta1 * first + rest1 * gradient;
    second = beta2 * second + rest2 * gradient * gradient;
  }

  /// With m times Corrections::first, this is (m / c1) / (sqrt(v / c2) + eps), as in PyTorch.
  /// Taking c2 out of the root shortens the chain of operations that bounds a CPU's speed.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real quotient(Real first, Real second) const {
    return first / (Kokkos::sqrt(second) + eps);
  }
};

}  // namespace fusestep::detail
