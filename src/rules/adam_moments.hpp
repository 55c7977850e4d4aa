// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

// The part of Adam that LAMB shares. Kingma and Ba, arXiv 1412.6980, algorithm 1.

namespace fusestep::detail {

/// Adam's bias corrections at step t, where c1 = 1 - beta1^t and c2 = 1 - beta2^t.
struct BiasCorrections {
  double of_step = 1;  ///< sqrt(c2) / c1
  double of_eps = 1;   ///< sqrt(c2)

  template <class Settings>
  KOKKOS_INLINE_FUNCTION BiasCorrections(const Settings& settings, std::int64_t step) {
    if (!settings.bias_correction) return;
    const auto t = static_cast<double>(step);
    of_eps = Kokkos::sqrt(1 - Kokkos::pow(settings.beta2, t));
    of_step = of_eps / (1 - Kokkos::pow(settings.beta1, t));
  }
};

template <class Real>
struct AdamMoments {
  // 1 - beta is formed in double: in float, 1 - 0.999 is wrong by a part in 10^5.
  Real beta1, rest1, beta2, rest2, eps;
  /// Whether the second moment is held above a floor. That is needed when eps is too small to hide
  /// what the second moment loses by underflow.
  bool has_floor;

  static constexpr Real least_normal = Kokkos::Experimental::norm_min_v<Real>;

  template <class Settings>
  KOKKOS_INLINE_FUNCTION AdamMoments(const Settings& settings, BiasCorrections corrections)
      : beta1(Real(settings.beta1)),
        rest1(Real(1 - settings.beta1)),
        beta2(Real(settings.beta2)),
        rest2(Real(1 - settings.beta2)),
        // Never 0, so that a weight without a gradient is not moved by 0 over 0.
        eps(Real(Kokkos::fmax(settings.eps * corrections.of_eps, double{least_normal}))),
        // Underflow of the second moment makes the divisor smaller by at most this root.
        has_floor(settings.eps < 0x1p20 * Kokkos::sqrt(least_normal / (1 - settings.beta2))) {}

  KOKKOS_FORCEINLINE_FUNCTION void advance(Real gradient, Real& first, Real& second) const {
    first = beta1 * first + rest1 * gradient;
    second = beta2 * second + rest2 * gradient * gradient;
    if (!has_floor) return;
    // Squares underflow first, and dividing a non-zero first moment by a second moment that was
    // stored as 0 would make a huge step. The floor is twice the least normal number, so that it
    // can decay without becoming subnormal.
    const Real least = first != 0 ? 2 * least_normal : Real(0);
    second = second < least ? least : second;
  }

  /// With m times BiasCorrections::of_step, this is (m / c1) / (sqrt(v / c2) + eps), as in PyTorch.
  /// Taking c2 out of the root shortens the chain of operations that bounds a CPU's speed.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real quotient(Real first, Real second) const {
    return first / (Kokkos::sqrt(second) + eps);
  }
};

}  // namespace fusestep::detail
