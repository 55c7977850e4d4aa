// SPDX-License-Identifier: Apache-2.0
#pragma once

// LAMB (You et al., arXiv 1904.00962): AdamW's direction, scaled for each tensor by the ratio of
// the weights' norm to the direction's. The ratio is not clamped, and applies without decay too.

#include "adam_moments.hpp"
#include "declaration.hpp"

#include <fusestep/rules.hpp>

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct LambRule : Lamb {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Lamb, lr, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, beta1, limits::below_one),
                      FUSESTEP_SETTING(Lamb, beta2, limits::below_one),
                      FUSESTEP_SETTING(Lamb, eps, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, bias_correction, limits::flag),
                      FUSESTEP_SETTING(Lamb, norm_of_master, limits::flag)};
  }
  /// Without decay, the trust ratio undoes the scale of the direction.
  static double tiny_gradient(const Lamb& rule) {
    return rule.eps == Lamb{}.eps && rule.weight_decay > 0 ? rule.eps / 100 : 0;
  }
  static constexpr StateArray state[] = {{.name = "first_moment"},
                                         {.name = "second_moment", .can_be_negative = false}};

  template <class Real>
  struct Step {
    double lr;
    AdamMoments<Real> adam;
    Real correction, decay;
    bool takes_norm_of_master;

    KOKKOS_INLINE_FUNCTION Step(const Lamb& rule, std::int64_t step)
        : Step(rule, BiasCorrections(rule, step)) {}

    KOKKOS_INLINE_FUNCTION Step(const Lamb& rule, BiasCorrections corrections)
        : lr(rule.lr),
          adam(rule, corrections),
          correction(Real(corrections.of_step)),
          decay(Real(rule.weight_decay)),
          takes_norm_of_master(rule.norm_of_master) {}

    KOKKOS_FORCEINLINE_FUNCTION void advance(Real gradient, Real (&moments)[2]) const {
      adam.advance(gradient, moments[0], moments[1]);
    }

    KOKKOS_FORCEINLINE_FUNCTION Real direction(Real weight, const Real (&moments)[2]) const {
      return adam.quotient(correction * moments[0], moments[1]) +
             (decay * finite_part(weight) - nan_unless_finite(moments[1]));
    }
  };
};

}  // namespace fusestep::detail
