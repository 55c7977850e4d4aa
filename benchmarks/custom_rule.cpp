// SPDX-License-Identifier: Apache-2.0
// Rules as a program would declare them, against the built-in AdamW.

#include "../examples/adafactor/adafactor.hpp"
#include "race.hpp"
#include "sections.hpp"

#include <fusestep/custom_rule.hpp>

namespace bench {

struct OwnAdam {
  static constexpr std::string_view rule_name = "own_adam";
  double lr = adamw.lr;
  double beta1 = adamw.beta1;
  double beta2 = adamw.beta2;
  double eps = adamw.eps;
  double weight_decay = adamw.weight_decay;

  static constexpr auto settings() {
    namespace limits = fusestep::limits;
    return std::array{FUSESTEP_SETTING(OwnAdam, lr, limits::non_negative),
                      FUSESTEP_SETTING(OwnAdam, beta1, limits::below_one),
                      FUSESTEP_SETTING(OwnAdam, beta2, limits::below_one),
                      FUSESTEP_SETTING(OwnAdam, eps, limits::positive),
                      FUSESTEP_SETTING(OwnAdam, weight_decay, limits::non_negative)};
  }
  static constexpr fusestep::StateArray state[] = {{.name = "m"},
                                                   {.name = "v", .can_be_negative = false}};

  template <class Real>
  struct Step {
    Real rate, rate1, rate2, correction, eps, kept;

    KOKKOS_INLINE_FUNCTION Step(const OwnAdam& rule, std::int64_t step)
        : rate(Real(rule.lr / (1 - Kokkos::pow(rule.beta1, static_cast<double>(step))))),
          rate1(Real(1 - rule.beta1)),
          rate2(Real(1 - rule.beta2)),
          correction(Real(1 / (1 - Kokkos::pow(rule.beta2, static_cast<double>(step))))),
          eps(Real(rule.eps)),
          kept(Real(1 - rule.lr * rule.weight_decay)) {}

    KOKKOS_FORCEINLINE_FUNCTION Real update(Real gradient, Real weight, Real (&moments)[2]) const {
      auto& [m, v] = moments;
      m += rate1 * (gradient - m);
      v += rate2 * (gradient * gradient - v);
      return kept * weight - rate * m / (Kokkos::sqrt(correction * v) + eps);
    }
  };
};

void time_custom_rule(Results& results, const Effort& effort) {
  for (const DataType type : {DataType::float32, DataType::bfloat16}) {
    const Model model(gpt2_small(effort.shrink), type);
    const auto times =
        race({stepper(model.group(OwnAdam{})), stepper(model.group(adamw))}, effort.rounds);
    results.add(std::string("GPT-2 small, AdamW as a program's own rule, ") +
                    (type == DataType::float32 ? "fp32" : "bf16 master"),
                times[0], "the built-in one", times[1]);
  }

  fusestep::Group factored("matrices", example::Adafactor{});
  fusestep::Group plain("matrices", adamw);
  for (int layer = 0; layer < std::max(1, 12 / effort.shrink); ++layer) {
    for (const auto& [rows, columns] :
         {std::pair(2304, 768), {768, 768}, {3072, 768}, {768, 3072}}) {
      const Kokkos::View<float**> weight("weight", rows, columns);
      const Kokkos::View<float**> gradient("gradient", rows, columns);
      fill_randomly(gradient.data(), std::int64_t{rows} * columns, DataType::float32);
      const std::string name = std::to_string(layer) + "." + std::to_string(rows + 2 * columns);
      factored.add(name, weight, gradient);
      plain.add(name, weight, gradient);
    }
  }
  const auto times = race({stepper(factored), stepper(plain)}, effort.rounds);
  results.add("GPT-2 small's matrices, the example's Adafactor", times[0], "our AdamW", times[1]);
}

}  // namespace bench
