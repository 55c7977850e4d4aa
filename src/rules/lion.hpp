// SPDX-License-Identifier: Apache-2.0
#pragma once

// Lion (Chen et al., arXiv 2302.06675). The sign of 0 is 0, and NaN propagates.

/* table
[struct.Lion]
rule_name = "lion"
doc = "The settings of Lion, which moves each weight by the sign of its momentum."
[struct.Lion.fields]
lr = { default = 1e-4, limits = "non_negative" }
beta1 = { default = 0.9, limits = "below_one" }
beta2 = { default = 0.99, limits = "below_one" }
weight_decay = { default = 0.0, limits = "non_negative" }
*/

#include "../settings/declared.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct LionRule : Declared<Lion> {
  static constexpr StateArray state[] = {{.name = "first_moment"}};

  template <class Real>
  struct Step : ShowsBadState {
    Real lr, beta1, rest1, beta2, rest2, decay;

    KOKKOS_INLINE_FUNCTION Step(const Lion& rule, std::int64_t /*step*/)
        : lr(Real(rule.lr)),
          beta1(Real(rule.beta1)),
          rest1(Real(1 - rule.beta1)),
          beta2(Real(rule.beta2)),
          rest2(Real(1 - rule.beta2)),
          decay(Real(rule.weight_decay)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real (&moments)[1]) const {
      const Real blend = beta1 * moments[0] + rest1 * gradient;
      const Real sign = Kokkos::fabs(blend) > 0 ? Kokkos::copysign(Real(1), blend) : blend;
      moments[0] = beta2 * moments[0] + rest2 * gradient;
      return (weight - nan_unless_finite(moments[0])) - lr * (sign + decay * finite_part(weight));
    }
  };
};

}  // namespace fusestep::detail
