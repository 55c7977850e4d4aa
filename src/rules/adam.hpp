// SPDX-License-Identifier: Apache-2.0
#pragma once

// Adam (Kingma and Ba, arXiv 1412.6980), with decoupled decay (Loshchilov and Hutter, arXiv
// 1711.05101) or L2, and AMSGrad in PyTorch's form: the maximum is taken before bias correction.

/* table
[struct.Adam]
rule_name = "adam"
doc = "The settings of Adam. By default its weight decay is decoupled, as in AdamW."
[struct.Adam.fields]
lr = { default = 1e-3, limits = "non_negative" }
beta1 = { default = 0.9, limits = "below_one" }
beta2 = { default = 0.999, limits = "below_one" }
eps = { default = 1e-8, limits = "non_negative" }
weight_decay = { default = 0.0, limits = "non_negative" }
decoupled_decay = { default = true, doc = """Decays the weight directly, as AdamW does. Without \
  this, the decay is added to the gradient (L2).""" }
bias_correction = { default = true }
amsgrad = { default = false, fixed = true, doc = "Uses the running maximum of the second moment." }
*/

#include "../settings/declared.hpp"
#include "adam_moments.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct AmsgradRule;

struct AdamRule : Declared<Adam> {
  using Forms = fusestep::Forms<AdamRule, AmsgradRule>;
  [[nodiscard]] int form(const TensorShape& /*shape*/) const { return amsgrad ? 1 : 0; }

  static double tiny_gradient(const Adam& rule) {
    return rule.eps == Adam{}.eps ? rule.eps / 100 : 0;
  }
  static constexpr StateArray state[] = {{.name = "first_moment"},
                                         {.name = "second_moment", .can_be_negative = false}};

  template <class Real>
  struct Step : GradientDecay<Real>, ShowsBadState {
    AdamMoments<Real> adam;
    Real rate, decay;

    KOKKOS_INLINE_FUNCTION Step(const Adam& rule, std::int64_t step)
        : Step(rule, BiasCorrections(rule, step)) {}

    KOKKOS_INLINE_FUNCTION Step(const Adam& rule, BiasCorrections corrections)
        : GradientDecay<Real>{Real(rule.decoupled_decay ? 0 : rule.weight_decay)},
          adam(rule, corrections),
          rate(Real(rule.lr * corrections.of_step)),
          decay(Real(rule.decoupled_decay ? rule.lr * rule.weight_decay : 0)) {}

    KOKKOS_FORCEINLINE_FUNCTION bool& is_rare_case() { return adam.has_floor; }

    /// AMSGrad has a third moment.
    template <int count>
    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight,
                                            Real (&moments)[count]) const {
      adam.advance(gradient, moments[0], moments[1]);
      if constexpr (count == 3) moments[2] = moments[2] > moments[1] ? moments[2] : moments[1];
      return (weight - decay * finite_part(weight)) -
             adam.quotient(rate * moments[0] - nan_unless_finite(moments[count - 1]),
                           moments[count - 1]);
    }
  };
};

struct AmsgradRule : AdamRule {
  static constexpr StateArray state[] = {AdamRule::state[0],
                                         AdamRule::state[1],
                                         {.name = "max_second_moment", .can_be_negative = false}};
};

}  // namespace fusestep::detail
