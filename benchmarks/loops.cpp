// SPDX-License-Identifier: Apache-2.0
// What a rule gains from a loop over bundles of its own for each common format. It is a program
// apart, since it compiles each rule twice more, with those loops and without.

#include "race.hpp"

#include "rules/adam.hpp"
#include "rules/lamb.hpp"
#include "rules/lion.hpp"
#include "rules/sgd.hpp"

#include <fusestep/custom_rule.hpp>

#include <array>
#include <iostream>
#include <optional>
#include <string>

namespace bench {

/// A built-in rule, with a loop for every common format or for none.
template <class BuiltIn, bool has_loops>
struct Variant : BuiltIn {
  static constexpr std::string_view rule_name = "variant";
  using Forms = fusestep::Forms<BuiltIn>;
  [[nodiscard]] static int form(const fusestep::TensorShape& /*shape*/) { return 0; }
};

}  // namespace bench

namespace fusestep::detail {

template <class BuiltIn, bool has_loops>
struct CustomRule<bench::Variant<BuiltIn, has_loops>> {
  using Variant = bench::Variant<BuiltIn, has_loops>;
  static const std::type_info* type() { return &typeid(Variant); }
  static const RuleKind* kind() {
    return kind_for<Variant, std::conditional_t<has_loops, CommonBundleFormats, FormatList<>>>();
  }
};

}  // namespace fusestep::detail

namespace bench {
namespace {

namespace detail = fusestep::detail;

std::string name_of(detail::BundleFormats formats) {
  using fusestep::Master;
  const auto type = [](DataType each) {
    return std::array{"fp32", "fp64", "fp16", "bf16", "8-bit"}.at(static_cast<std::size_t>(each));
  };
  const char* master = formats.master == Master::float32               ? " master"
                       : formats.master == Master::remainder           ? " remainder"
                       : formats.master == Master::stochastic_rounding ? " stochastic"
                                                                       : "";
  return std::string(type(formats.weights)) + master + ", " + type(formats.moments) + " moments";
}

template <class BuiltIn, class... Fixed>
void time_loops(Results& results, const std::string& rule, int shrink,
                detail::FormatList<Fixed...> /*all*/) {
  using fusestep::Moments;
  std::optional<Model> model;
  for (const auto formats :
       {detail::BundleFormats{Fixed::weights, Fixed::master, Fixed::moments}...}) {
    if (!model || model->type != formats.weights)
      model.emplace(gpt2_small(shrink), formats.weights);
    const fusestep::GroupOptions options{
        .master = formats.master,
        .moments = formats.moments == DataType::int8       ? Moments::int8
                   : formats.moments == DataType::bfloat16 ? Moments::bfloat16
                                                           : Moments::full};
    const auto times = race({stepper(model->group(Variant<BuiltIn, true>{}, options)),
                             stepper(model->group(Variant<BuiltIn, false>{}, options))},
                            31);
    results.add(rule + ", " + name_of(formats), times[0], "the general loop", times[1]);
  }
}

}  // namespace
}  // namespace bench

int main() {  // NOLINT(bugprone-exception-escape): the runtime prints what went wrong
  using namespace fusestep::detail;
  const Kokkos::ScopeGuard kokkos;
  // The smaller model fits in a large cache. It stands for a machine with faster memory.
  for (const int shrink : {4, 128}) {
    bench::Results results(&std::cout, "1/" + std::to_string(shrink) + " of GPT-2 small");
    bench::time_loops<AdamRule>(results, "Adam", shrink, CommonBundleFormats{});
    bench::time_loops<AmsgradRule>(results, "AMSGrad", shrink, CommonBundleFormats{});
    bench::time_loops<LionRule>(results, "Lion", shrink, CommonBundleFormats{});
    bench::time_loops<SgdRule>(results, "SGD", shrink, CommonBundleFormats{});
    bench::time_loops<LambRule>(results, "LAMB", shrink, CommonBundleFormats{});
  }
}
