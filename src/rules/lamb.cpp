// SPDX-License-Identifier: Apache-2.0
// LAMB (You et al., arXiv 1904.00962): AdamW's direction, scaled for each tensor by the ratio of
// the weights' norm to the direction's. The ratio is not clamped, and applies without decay too.

#include "rules/adam_moments.hpp"
#include "step/trust_ratio_kernels.hpp"

namespace fusestep::detail {

struct LambRule {
  using Settings = Lamb;
  static constexpr int moment_count = 2;
  static constexpr Field fields[] = {FUSESTEP_FIELD(Lamb, lr, limits::non_negative),
                                     FUSESTEP_FIELD(Lamb, beta1, limits::below_one),
                                     FUSESTEP_FIELD(Lamb, beta2, limits::below_one),
                                     FUSESTEP_FIELD(Lamb, eps, limits::non_negative),
                                     FUSESTEP_FIELD(Lamb, weight_decay, limits::non_negative),
                                     FUSESTEP_FIELD(Lamb, bias_correction, limits::flag),
                                     FUSESTEP_FIELD(Lamb, norm_of_master, limits::flag)};

  KOKKOS_INLINE_FUNCTION static Corrections corrections(const Lamb& settings, std::int64_t step) {
    return bias_corrections(settings, step);
  }

  template <class Real>
  struct Step {
    AdamMoments<Real> adam;
    Real correction, decay;

    KOKKOS_FORCEINLINE_FUNCTION Step(const Lamb& settings, Corrections corrections)
        : adam(settings, corrections),
          correction(Real(corrections.first)),
          decay(Real(settings.weight_decay)) {}

    KOKKOS_FORCEINLINE_FUNCTION void advance(Real gradient, Real* moments) const {
      adam.advance(gradient, moments[0], moments[1]);
    }

    KOKKOS_FORCEINLINE_FUNCTION Real direction(Real weight, const Real* moments) const {
      return adam.quotient(correction * moments[0], moments[1]) + decay * weight;
    }
  };
};

RuleKind lamb_rule() { return kind_of_trust_ratio_rule<LambRule>(); }

}  // namespace fusestep::detail
