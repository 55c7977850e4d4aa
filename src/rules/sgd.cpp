// SPDX-License-Identifier: Apache-2.0
// Gradient descent with momentum, in PyTorch's form (Sutskever et al., ICML 2013, with the rate
// kept out of the momentum). The decay is added to the gradient.

#include "step/update_kernels.hpp"

namespace fusestep::detail {

struct SgdRule {
  using Settings = Sgd;
  static constexpr int moment_count = 1;
  static constexpr Field fields[] = {FUSESTEP_FIELD(Sgd, lr, limits::non_negative),
                                     FUSESTEP_FIELD(Sgd, momentum, limits::up_to_one),
                                     FUSESTEP_FIELD(Sgd, dampening, limits::up_to_one),
                                     FUSESTEP_FIELD(Sgd, weight_decay, limits::non_negative),
                                     FUSESTEP_FIELD(Sgd, nesterov, limits::flag)};

  /// The share of the gradient that enters the momentum: all of it at a tensor's first step.
  KOKKOS_INLINE_FUNCTION static Corrections corrections(const Sgd& settings, std::int64_t step) {
    return {.first = step == 1 || settings.momentum == 0 ? 1 : 1 - settings.dampening};
  }

  template <class Real>
  struct Step {
    Real lr, momentum, share, gradient_decay, of_gradient, of_momentum;

    KOKKOS_FORCEINLINE_FUNCTION Step(const Sgd& settings, Corrections corrections)
        : lr(Real(settings.lr)),
          momentum(Real(settings.momentum)),
          share(Real(corrections.first)),
          gradient_decay(Real(settings.weight_decay)),
          of_gradient(settings.nesterov ? 1 : 0),
          of_momentum(settings.nesterov ? momentum : 1) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real* moments) const {
      moments[0] = momentum * moments[0] + share * gradient;
      return weight - lr * (of_gradient * gradient + of_momentum * moments[0]);
    }
  };
};

RuleKind sgd_rule() { return kind_of_rule<SgdRule>(); }

}  // namespace fusestep::detail
