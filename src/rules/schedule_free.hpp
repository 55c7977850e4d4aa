// SPDX-License-Identifier: Apache-2.0
#pragma once

// Schedule-free AdamW (Defazio et al., arXiv 2405.15682). z takes the steps, x is a weighted mean
// of all z so far, and the weights hold y = beta1 x + (1 - beta1) z. So x needs no memory.

/* table
[struct.ScheduleFree]
rule_name = "schedule_free"
doc = """The settings of schedule-free AdamW, whose learning rate needs no decay. Evaluate it with \
  the weights that `swap_averages` gives."""
[struct.ScheduleFree.fields]
lr = { default = 0.0025, limits = "non_negative" }
beta1 = { default = 0.9, limits = ["FLT_MIN", "1 - 0x1p-53", "a number in (0, 1)"], doc = """The \
  share of the average in the weights at which gradients are taken, in (0, 1).""" }
beta2 = { default = 0.999, limits = "below_one" }
eps = { default = 1e-8, limits = "non_negative" }
weight_decay = { default = 0.0, limits = "non_negative" }
warmup_steps = { default = 0, limits = "count", doc = """The rate rises linearly over so many \
  updates of a tensor.""" }
r = { default = 0.0, limits = ["0", "8", "a number in [0, 8]"], doc = """In the average, update t \
  is weighted by t to this power.""" }
weight_lr_power = { default = 2.0, limits = ["0", "4", "a number in [0, 4]"], doc = """It is also \
  weighted by the largest rate so far, to this power.""" }
*/

#include "../formats/numbers.hpp"
#include "../settings/declared.hpp"
#include "declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

struct ScheduleFreeRule : Declared<ScheduleFree> {
  static double tiny_gradient(const ScheduleFree& rule) {
    return rule.eps == ScheduleFree{}.eps ? rule.eps / 100 : 0;
  }
  static constexpr StateArray state[] = {
      {.name = "z", .starts_as_weight = true},
      {.name = "second_moment", .can_be_negative = false},
      {.name = "largest_rate", .can_be_negative = false, .extent = Extent::number},
      {.name = "weight_sum", .can_be_negative = false, .extent = Extent::number},
      // y was formed with it, so x needs it once the setting has changed.
      {.name = "last_beta1", .can_be_negative = false, .extent = Extent::number}};

  template <class Real>
  struct Step {
    static constexpr Real least_normal = Kokkos::Experimental::norm_min_v<Real>;
    double lr, beta1, weight_of_step, weight_lr_power;
    Real beta2, rest2, correction, eps, rate, decay;
    Real to_z = 0;  ///< how far y goes towards the old z
    Real of_z = 0;  ///< how far y follows a move of z

    KOKKOS_INLINE_FUNCTION Step(const ScheduleFree& rule, std::int64_t step)
        : Step(rule, static_cast<double>(step),
               Kokkos::sqrt(1 - Kokkos::pow(rule.beta2, static_cast<double>(step)))) {}

    KOKKOS_INLINE_FUNCTION Step(const ScheduleFree& rule, double t, double root_of_c2)
        : lr(rule.lr * (t / Kokkos::fmax(t, static_cast<double>(rule.warmup_steps)))),
          beta1(rule.beta1),
          weight_of_step(Kokkos::pow(t, rule.r)),
          weight_lr_power(rule.weight_lr_power),
          beta2(Real(rule.beta2)),
          rest2(Real(1 - rule.beta2)),
          correction(Real(root_of_c2)),
          eps(Real(Kokkos::fmax(rule.eps * root_of_c2, double{least_normal}))),
          rate(Real(lr)),
          decay(Real(rule.weight_decay)) {}
  };

  /// A weight that has been made infinite, or finite again, starts anew.
  template <class Real>
  KOKKOS_FORCEINLINE_FUNCTION static Real z_beside(Real y, Real z) {
    return Kokkos::fabs(z - y) == Kokkos::Experimental::infinity_v<Real> ? y : z;
  }

  struct Weigh {
    static constexpr Pass pass{.over = Extent::number};

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void finish(Step<Real>& step, Whole& tensor) {
      const double largest = tensor.state[2] = Kokkos::fmax(tensor.state[2], step.lr);
      const double weight =
          step.weight_of_step * (step.weight_lr_power == 2
                                     ? largest * largest
                                     : Kokkos::pow(largest, step.weight_lr_power));
      const double sum = tensor.state[3] += weight;
      const double share = (sum > 0 ? weight / sum : 0) + nan_unless_finite(sum);
      const double last = tensor.state[4] > 0 ? tensor.state[4] : step.beta1;
      tensor.state[4] = step.beta1;
      step.to_z = Real(share + (1 - share) * (1 - step.beta1 / last));
      step.of_z = Real(1 - step.beta1 * (1 - share));
    }
  };

  /// The limits apply to z. x and y are means of its values, and so obey them too.
  struct Move {
    static constexpr Pass pass{.weight = Access::write, .state = Access::write};
    static constexpr Extras extras{.applies_limits = true};

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      const bool is_infinite = Kokkos::isinf(cell.weight) && !cell.is_frozen();
      const Real y = is_infinite ? cell.bounded(cell.weight) : cell.weight;
      const Real z = z_beside(y, cell.state[0]);
      const Real square = step.beta2 * cell.state[1] + step.rest2 * cell.gradient * cell.gradient;
      // A square that has underflowed must not make the step larger.
      const Real least = cell.gradient != 0 ? 2 * Step<Real>::least_normal : Real(0);
      const Real second = cell.state[1] = square < least ? least : square;
      const Real direction = step.correction * cell.gradient / (Kokkos::sqrt(second) + step.eps) +
                             (step.decay * finite_part(y) - nan_unless_finite(second));
      const Real moved = cell.bounded(z - step.rate * cell.step_factor * direction);
      const Real change = step.to_z * change_between(y, z) + step.of_z * change_between(z, moved);
      cell.state[0] = cell.is_frozen() ? y : moved;
      cell.weight = cell.is_frozen() ? y : cell.bounded(y + change);
    }
  };

  using Passes = fusestep::Passes<Weigh, Move>;

  /// Gives x.
  struct Evaluate {
    static constexpr Pass pass{.reads_gradient = false, .weight = Access::write};
    static constexpr Extras extras{.applies_limits = true, .evaluates = true};

    template <class Real>
    KOKKOS_INLINE_FUNCTION static void recall(Step<Real>& step, const Whole& tensor) {
      if (tensor.state[4] > 0) step.beta1 = tensor.state[4];
    }

    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION static void apply(const Step<Real>& step, FullCell<Real>& cell) {
      const Real y = cell.weight;
      const Real x = y + Real(1 - 1 / step.beta1) * change_between(y, z_beside(y, cell.state[0]));
      cell.weight = cell.is_frozen() || x == y ? y : cell.bounded(x);
    }
  };
};

}  // namespace fusestep::detail
