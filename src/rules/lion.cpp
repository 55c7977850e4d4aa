// SPDX-License-Identifier: Apache-2.0
// Lion (Chen et al., arXiv 2302.06675). The sign of 0 is 0, and NaN propagates.

#include "step/update_kernels.hpp"

namespace fusestep::detail {

struct LionRule {
  using Settings = Lion;
  static constexpr int moment_count = 1;
  static constexpr Field fields[] = {FUSESTEP_FIELD(Lion, lr, limits::non_negative),
                                     FUSESTEP_FIELD(Lion, beta1, limits::below_one),
                                     FUSESTEP_FIELD(Lion, beta2, limits::below_one),
                                     FUSESTEP_FIELD(Lion, weight_decay, limits::non_negative)};

  template <class Real>
  struct Step {
    Real lr, beta1, rest1, beta2, rest2, decay;

    KOKKOS_FORCEINLINE_FUNCTION Step(const Lion& settings, Corrections /*none*/)
        : lr(Real(settings.lr)),
          beta1(Real(settings.beta1)),
          rest1(Real(1 - settings.beta1)),
          beta2(Real(settings.beta2)),
          rest2(Real(1 - settings.beta2)),
          decay(Real(settings.weight_decay)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real* moments) const {
      const Real blend = beta1 * moments[0] + rest1 * gradient;
      const Real sign = Kokkos::fabs(blend) > 0 ? Kokkos::copysign(Real(1), blend) : blend;
      moments[0] = beta2 * moments[0] + rest2 * gradient;
      return weight - lr * (sign + decay * weight);
    }
  };
};

RuleKind lion_rule() { return kind_of_rule<LionRule>(); }

}  // namespace fusestep::detail
