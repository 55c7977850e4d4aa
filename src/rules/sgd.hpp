// SPDX-License-Identifier: Apache-2.0
#pragma once

// Gradient descent with momentum, in PyTorch's form (Sutskever et al., ICML 2013, with the rate
// kept out of the momentum). The decay is added to the gradient.

/* table
[struct.Sgd]
rule_name = "sgd"
doc = "The settings of stochastic gradient descent with momentum, as in PyTorch."
[struct.Sgd.fields]
lr = { default = 1e-3, limits = "non_negative" }
momentum = { default = 0.0, limits = "up_to_one", doc = """The share of the moment that each \
  step keeps, in [0, 1].""" }
dampening = { default = 0.0, limits = "up_to_one", doc = """The share of the gradient that is \
  left out of the moment, in [0, 1].""" }
weight_decay = { default = 0.0, limits = "non_negative" }
nesterov = { default = false }
*/

#include "../settings/declared.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct SgdRule : Declared<Sgd> {
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  template <class Real>
  struct Step : GradientDecay<Real> {
    Real lr, momentum, share, of_gradient, of_momentum;

    // At a tensor's first step, all of the gradient enters the momentum.
    KOKKOS_INLINE_FUNCTION Step(const Sgd& rule, std::int64_t step)
        : GradientDecay<Real>{Real(rule.weight_decay)},
          lr(Real(rule.lr)),
          momentum(Real(rule.momentum)),
          share(Real(step == 1 || rule.momentum == 0 ? 1 : 1 - rule.dampening)),
          of_gradient(rule.nesterov ? 1 : 0),
          of_momentum(rule.nesterov ? momentum : 1) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real (&moments)[1]) const {
      moments[0] = momentum * moments[0] + share * gradient;
      return weight - lr * (of_gradient * gradient + of_momentum * moments[0]);
    }
  };
};

}  // namespace fusestep::detail
