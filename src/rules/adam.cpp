// SPDX-License-Identifier: Apache-2.0
// Adam (Kingma and Ba, arXiv 1412.6980), with decoupled decay (Loshchilov and Hutter, arXiv
// 1711.05101) or L2, and AMSGrad in PyTorch's form: the maximum is taken before bias correction.

#include "rules/adam_moments.hpp"
#include "step/update_kernels.hpp"

namespace fusestep::detail {

template <bool amsgrad>
struct AdamRule {
  using Settings = Adam;
  static constexpr int moment_count = amsgrad ? 3 : 2;
  static constexpr Field fields[8] = {FUSESTEP_FIELD(Adam, lr, limits::non_negative),
                                      FUSESTEP_FIELD(Adam, beta1, limits::below_one),
                                      FUSESTEP_FIELD(Adam, beta2, limits::below_one),
                                      FUSESTEP_FIELD(Adam, eps, limits::non_negative),
                                      FUSESTEP_FIELD(Adam, weight_decay, limits::non_negative),
                                      FUSESTEP_FIELD(Adam, decoupled_decay, limits::flag),
                                      FUSESTEP_FIELD(Adam, bias_correction, limits::flag),
                                      FUSESTEP_FIELD(Adam, amsgrad, limits::flag, true)};

  static bool serves(const Adam& settings) { return settings.amsgrad == amsgrad; }

  KOKKOS_INLINE_FUNCTION static Corrections corrections(const Adam& settings, std::int64_t step) {
    return bias_corrections(settings, step);
  }

  template <class Real>
  struct Step {
    AdamMoments<Real> adam;
    Real rate, gradient_decay, decay;

    KOKKOS_FORCEINLINE_FUNCTION Step(const Adam& settings, Corrections corrections)
        : adam(settings, corrections),
          rate(Real(settings.lr * corrections.first)),
          gradient_decay(Real(settings.decoupled_decay ? 0 : settings.weight_decay)),
          decay(Real(settings.decoupled_decay ? settings.lr * settings.weight_decay : 0)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real* moments) const {
      adam.advance(gradient, moments[0], moments[1]);
      if constexpr (amsgrad) moments[2] = moments[2] > moments[1] ? moments[2] : moments[1];
      return (weight - decay * weight) -
             adam.quotient(rate * moments[0], moments[moment_count - 1]);
    }
  };
};

RuleKind adam_rule() { return kind_of_rule<AdamRule<false>>(); }
RuleKind amsgrad_rule() { return kind_of_rule<AdamRule<true>>(); }

}  // namespace fusestep::detail
