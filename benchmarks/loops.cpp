// SPDX-License-Identifier: Apache-2.0
// What a rule gains from a loop over rows of its own for each common format. It is a program apart,
// since it compiles each rule twice more, with those loops and without.

#include "race.hpp"

#include "kernels/trust_ratio_kernels.hpp"
#include "kernels/update_kernels.hpp"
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
};

}  // namespace bench

namespace fusestep::detail {

template <class BuiltIn, bool has_loops>
inline constexpr std::conditional_t<has_loops, CommonRowFormats, FormatList<>>
    fixed_formats_of<bench::Variant<BuiltIn, has_loops>>{};

template <bool has_loops>
struct CustomRule<bench::Variant<LambRule, has_loops>> {
  static const std::type_info* type() { return &typeid(bench::Variant<LambRule, has_loops>); }
  static const RuleKind* kind() { return trust_ratio_kind<bench::Variant<LambRule, has_loops>>(); }
};

}  // namespace fusestep::detail

namespace bench {
namespace {

namespace detail = fusestep::detail;

std::string name_of(detail::RowFormats formats) {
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
       {detail::RowFormats{Fixed::weights, Fixed::master, Fixed::moments}...}) {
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
    bench::time_loops<AdamRule>(results, "Adam", shrink, CommonRowFormats{});
    bench::time_loops<AmsgradRule>(results, "AMSGrad", shrink, CommonRowFormats{});
    bench::time_loops<LionRule>(results, "Lion", shrink, CommonRowFormats{});
    bench::time_loops<SgdRule>(results, "SGD", shrink, CommonRowFormats{});
    bench::time_loops<LambRule>(results, "LAMB", shrink, CommonRowFormats{});
  }
}
