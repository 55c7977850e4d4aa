// SPDX-License-Identifier: Apache-2.0
#pragma once

// LAMB (You et al., arXiv 1904.00962): AdamW's direction, scaled for each tensor by the ratio of
// the weights' norm to the direction's. The ratio is not clamped, and applies without decay too.

/* table
[struct.Lamb]
rule_name = "lamb"
doc = "The settings of LAMB, which scales Adam's update by a trust ratio for each tensor."
[struct.Lamb.fields]
lr = { default = 1e-3, limits = "non_negative" }
beta1 = { default = 0.9, limits = "below_one" }
beta2 = { default = 0.999, limits = "below_one" }
eps = { default = 1e-6, limits = "non_negative" }
weight_decay = { default = 0.0, limits = "non_negative" }
bias_correction = { default = true }
norm_of_master = { default = true, doc = """For 16-bit weights, takes the trust ratio from the \
  master's norm, not the weight's.""" }
*/

#include "../settings/declared.hpp"
#include "adam_moments.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct LambRule : Declared<Lamb> {
  /// Without decay, the trust ratio undoes the scale of the direction.
  static double tiny_gradient(const Lamb& rule) {
    return rule.eps == Lamb{}.eps && rule.weight_decay > 0 ? rule.eps / 100 : 0;
  }
  static constexpr bool has_trust_ratio = true;
  static constexpr StateArray state[] = {{.name = "first_moment"},
                                         {.name = "second_moment", .can_be_negative = false}};

  template <class Real>
  struct Step {
    double lr;
    AdamMoments<Real> adam;
    Real correction, decay;
    Real rate = 0;  ///< with the trust ratio
    bool takes_norm_of_master;

    KOKKOS_INLINE_FUNCTION Step(const Lamb& rule, std::int64_t step)
        : Step(rule, BiasCorrections(rule, step)) {}

    KOKKOS_INLINE_FUNCTION Step(const Lamb& rule, BiasCorrections corrections)
        : lr(rule.lr),
          adam(rule, corrections),
          correction(Real(corrections.of_step)),
          decay(Real(rule.weight_decay)),
          takes_norm_of_master(rule.norm_of_master) {}

    KOKKOS_FORCEINLINE_FUNCTION bool& is_rare_case() { return adam.has_floor; }

    [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real direction(const Cell<Real>& cell) const {
      return adam.quotient(correction * cell.state[0], cell.state[1]) +
             (decay * finite_part(cell.weight) - nan_unless_finite(cell.state[1]));
    }
  };

  struct FindDirection {
    static constexpr Pass pass{.state = Access::write, .sums = {Sum::of_squares, Sum::of_squares}};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static bool reads_visible_weight(const Step<Real>& step) {
      return !step.takes_norm_of_master;
    }

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, Cell<Real>& cell) {
      step.adam.advance(cell.gradient, cell.state[0], cell.state[1]);
    }

    // The next pass sees the moments as they were stored, and the norm must be that of its
    // direction.
    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void measure(const Step<Real>& step, FullCell<Real>& cell) {
      cell.terms[0] = finite_part(cell.visible_weight);
      cell.terms[1] = step.direction(cell);
    }

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, FullWhole& tensor) {
      Trust& trust = tensor.trust;
      trust = {Kokkos::sqrt(tensor.sums[0]), Kokkos::sqrt(tensor.sums[1]), 1};
      if (tensor.uses_trust_ratio && trust.weight_norm != 0 && trust.update_norm != 0) {
        trust.ratio = trust.weight_norm / trust.update_norm;
      }
      step.rate = Real(step.lr * trust.ratio);
    }
  };

  /// Forms the direction again, which moves fewer bytes than keeping it would.
  struct Move {
    static constexpr Pass pass{.reads_gradient = false, .weight = Access::write};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, Cell<Real>& cell) {
      cell.weight -= step.rate * step.direction(cell);
    }
  };

  using Passes = fusestep::Passes<FindDirection, Move>;
};

}  // namespace fusestep::detail
