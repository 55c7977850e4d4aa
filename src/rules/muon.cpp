// SPDX-License-Identifier: Apache-2.0
// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: a matrix moves along its
// momentum, made nearly orthogonal. The iteration runs in fp32 or fp64, where PyTorch's is in bf16.

#include <fusestep/config.hpp>

#if FUSESTEP_HAS_KOKKOS_KERNELS

#include "step/matrix_kernels.hpp"

namespace fusestep::detail {

struct MuonRule {
  using Settings = Muon;
  static constexpr int moment_count = 1;
  static constexpr Limits iterations{0, 99, "a count below 100"};
  static constexpr Limits adjustment{0, 3, "a value of fusestep::RateAdjustment"};
  static constexpr Field fields[] = {FUSESTEP_FIELD(Muon, lr, limits::non_negative),
                                     FUSESTEP_FIELD(Muon, weight_decay, limits::non_negative),
                                     FUSESTEP_FIELD(Muon, momentum, limits::below_one),
                                     FUSESTEP_FIELD(Muon, nesterov, limits::flag),
                                     FUSESTEP_FIELD(Muon, ns_a, limits::finite),
                                     FUSESTEP_FIELD(Muon, ns_b, limits::finite),
                                     FUSESTEP_FIELD(Muon, ns_c, limits::finite),
                                     FUSESTEP_FIELD(Muon, eps, limits::scale),
                                     FUSESTEP_FIELD(Muon, ns_steps, iterations),
                                     FUSESTEP_FIELD(Muon, adjust_lr, adjustment)};

  KOKKOS_INLINE_FUNCTION static double rate_factor(const Muon& settings, double rows,
                                                   double columns) {
    switch (settings.adjust_lr) {
      case RateAdjustment::original: return Kokkos::sqrt(Kokkos::fmax(1.0, rows / columns));
      case RateAdjustment::match_rms_adamw: return 0.2 * Kokkos::sqrt(Kokkos::fmax(rows, columns));
      case RateAdjustment::spectral_unclamped: return Kokkos::sqrt(rows / columns);
      default: return 1;
    }
  }

  template <class Real>
  struct Step {
    Real momentum, rest, of_gradient, of_momentum;

    KOKKOS_FORCEINLINE_FUNCTION Step(const Muon& settings, Corrections /*none*/)
        : momentum(Real(settings.momentum)),
          rest(Real(1 - settings.momentum)),
          of_gradient(settings.nesterov ? rest : 0),
          of_momentum(settings.nesterov ? momentum : 1) {}

    /// An element of the matrix that is made orthogonal.
    KOKKOS_FORCEINLINE_FUNCTION Real direction(Real gradient, Real* moments) const {
      moments[0] = momentum * moments[0] + rest * gradient;
      return of_gradient * gradient + of_momentum * moments[0];
    }
  };
};

RuleKind muon_rule() { return kind_of_matrix_rule<MuonRule>(); }

}  // namespace fusestep::detail

#endif
