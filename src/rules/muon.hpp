// SPDX-License-Identifier: Apache-2.0
#pragma once

// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon: a matrix moves along its
// momentum, made nearly orthogonal. The iteration runs in fp32 or fp64, where PyTorch's is in bf16.

#include "declaration.hpp"
#include "fields.hpp"
#include "polynomial.hpp"

#include <fusestep/rules.hpp>

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct MuonRule : Muon {
  static constexpr Limits iterations{0, 99, "a count below 100"};
  static constexpr Limits adjustment{0, 3, "a value of fusestep::RateAdjustment"};
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Muon, lr, limits::non_negative),
                      FUSESTEP_SETTING(Muon, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Muon, momentum, limits::below_one),
                      FUSESTEP_SETTING(Muon, nesterov, limits::flag),
                      FUSESTEP_SETTING(Muon, ns_a, limits::finite),
                      FUSESTEP_SETTING(Muon, ns_b, limits::finite),
                      FUSESTEP_SETTING(Muon, ns_c, limits::finite),
                      FUSESTEP_SETTING(Muon, eps, normal_float),
                      FUSESTEP_SETTING(Muon, ns_steps, iterations),
                      FUSESTEP_SETTING(Muon, adjust_lr, adjustment)};
  }
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  [[nodiscard]] std::int64_t iteration_count() const { return ns_steps; }

  template <class Real>
  struct Step {
    Polynomial<Real> polynomial;
    Real momentum, rest, of_gradient, of_momentum, decay;
    double lr, least_norm;
    RateAdjustment adjustment;

    KOKKOS_INLINE_FUNCTION Step(const Muon& rule, std::int64_t /*step*/)
        : polynomial{Real(rule.ns_a), Real(rule.ns_b), Real(rule.ns_c)},
          momentum(Real(rule.momentum)),
          rest(Real(1 - rule.momentum)),
          of_gradient(rule.nesterov ? rest : 0),
          of_momentum(rule.nesterov ? momentum : 1),
          decay(Real(rule.lr * rule.weight_decay)),
          lr(rule.lr),
          least_norm(rule.eps),
          adjustment(rule.adjust_lr) {}

    /// An element of the matrix that is made orthogonal.
    KOKKOS_FORCEINLINE_FUNCTION Real direction(Real gradient, Real (&moments)[1]) const {
      moments[0] = momentum * moments[0] + rest * gradient;
      return of_gradient * gradient + of_momentum * moments[0];
    }

    [[nodiscard]] KOKKOS_INLINE_FUNCTION double rate(double rows, double columns) const {
      switch (adjustment) {
        case RateAdjustment::original: return lr * Kokkos::sqrt(Kokkos::fmax(1.0, rows / columns));
        case RateAdjustment::match_rms_adamw:
          return lr * (0.2 * Kokkos::sqrt(Kokkos::fmax(rows, columns)));
        case RateAdjustment::spectral_unclamped: return lr * Kokkos::sqrt(rows / columns);
        default: return lr;
      }
    }
  };
};

}  // namespace fusestep::detail
