// SPDX-License-Identifier: Apache-2.0
#pragma once

// AdEMAMix (Pagliardini, Ablin and Grangier, arXiv 2409.03137) as a rule of a program's own. It is
// AdamW with one more average of the gradient, which forgets slowly.

#include <fusestep/custom_rule.hpp>

#include <array>
#include <cstdint>
#include <string_view>

namespace example {

struct AdEMAMix {
  static constexpr std::string_view rule_name = "ademamix";
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double beta3 = 0.9999;
  double alpha = 5;
  double eps = 1e-8;
  double weight_decay = 0;

  static constexpr auto settings() {
    namespace limits = fusestep::limits;
    return std::array{FUSESTEP_SETTING(AdEMAMix, lr, limits::non_negative),
                      FUSESTEP_SETTING(AdEMAMix, beta1, limits::below_one),
                      FUSESTEP_SETTING(AdEMAMix, beta2, limits::below_one),
                      FUSESTEP_SETTING(AdEMAMix, beta3, limits::below_one),
                      FUSESTEP_SETTING(AdEMAMix, alpha, limits::non_negative),
                      FUSESTEP_SETTING(AdEMAMix, eps, limits::non_negative),
                      FUSESTEP_SETTING(AdEMAMix, weight_decay, limits::non_negative)};
  }

  static constexpr fusestep::StateArray state[] = {
      {.name = "first_moment"},
      {.name = "second_moment", .can_be_negative = false},
      {.name = "slow_moment"}};

  /// The coefficients that all elements of a tensor share in one step, and the update that uses
  /// them.
  template <class Real>
  struct Step {
    static constexpr Real least_square = 2 * Kokkos::Experimental::norm_min_v<Real>;
    Real lr, rate1, beta2, rate2, rate3, correction1, correction2, alpha, eps, kept;

    KOKKOS_INLINE_FUNCTION Step(const AdEMAMix& rule, std::int64_t step)
        : lr(Real(rule.lr)),
          rate1(Real(1 - rule.beta1)),
          beta2(Real(rule.beta2)),
          rate2(Real(1 - rule.beta2)),
          rate3(Real(1 - rule.beta3)),
          correction1(Real(1 / (1 - Kokkos::pow(rule.beta1, static_cast<double>(step))))),
          correction2(Real(1 / (1 - Kokkos::pow(rule.beta2, static_cast<double>(step))))),
          alpha(Real(rule.alpha)),
          eps(Real(rule.eps)),
          kept(Real(1 - rule.lr * rule.weight_decay)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real (&moments)[3]) const {
      auto& [fast, second, slow] = moments;
      fast += rate1 * (gradient - fast);
      second = beta2 * second + rate2 * gradient * gradient;
      // The second moment holds squares, so it underflows before the others do. Keep it above 0, or
      // a tiny eps would give a huge step or NaN.
      second = second < least_square ? least_square : second;
      slow += rate3 * (gradient - slow);
      const Real mix = correction1 * fast + alpha * slow;
      return kept * weight - lr * mix / (Kokkos::sqrt(correction2 * second) + eps);
    }
  };
};

}  // namespace example
