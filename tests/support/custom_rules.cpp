// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"

#include "adafactor/adafactor.hpp"
#include "ademamix/ademamix.hpp"

namespace fusestep::test {

struct DelayedDescent {
  static constexpr std::string_view rule_name = "delayed_descent";
  double lr = 0;
  double weight_decay = 0;

  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(DelayedDescent, lr, limits::non_negative),
                      FUSESTEP_SETTING(DelayedDescent, weight_decay, limits::non_negative)};
  }
  static constexpr StateArray state[] = {
      {"past1"}, {"past2"}, {"past3"}, {"past4"},
      {"past5"}, {"past6"}, {"past7"}, {.name = "start", .starts_as_weight = true}};

  template <class Real>
  struct Step {
    Real lr;
    KOKKOS_INLINE_FUNCTION Step(const DelayedDescent& rule, std::int64_t /*step*/)
        : lr(Real(rule.lr)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real /*weight*/, Real (&kept)[8]) const {
      const Real oldest = kept[6];
      for (int k = 6; k > 0; --k) kept[k] = kept[k - 1];
      kept[0] = gradient;
      return kept[7] - lr * oldest;
    }
  };
};

struct PlainDescent {
  static constexpr std::string_view rule_name = "plain_descent";
  double lr = 0;
  double weight_decay = 0;

  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(PlainDescent, lr, limits::non_negative),
                      FUSESTEP_SETTING(PlainDescent, weight_decay, limits::non_negative)};
  }
  static constexpr std::array<StateArray, 0> state{};

  template <class Real>
  struct Step {
    Real lr;
    KOKKOS_INLINE_FUNCTION Step(const PlainDescent& rule, std::int64_t /*step*/)
        : lr(Real(rule.lr)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight,
                                            Real (& /*unused*/)[1]) const {
      return weight - lr * gradient;
    }
  };
};

Rule ademamix(const Adam& adam, double beta3, double alpha) {
  return example::AdEMAMix{.lr = adam.lr,
                           .beta1 = adam.beta1,
                           .beta2 = adam.beta2,
                           .beta3 = beta3,
                           .alpha = alpha,
                           .eps = adam.eps,
                           .weight_decay = adam.weight_decay};
}

Rule adafactor(std::int64_t least_side) {
  return example::Adafactor{
      .lr = 0.05, .clipping_threshold = 0.9, .weight_decay = 0.1, .least_side = least_side};
}

Rule delayed_descent(double lr) { return DelayedDescent{.lr = lr}; }
Rule plain_descent(double lr) { return PlainDescent{.lr = lr}; }

}  // namespace fusestep::test
