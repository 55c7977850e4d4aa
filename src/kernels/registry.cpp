// SPDX-License-Identifier: Apache-2.0
// Finds a rule among the built-in ones, which kernels/CMakeLists.txt lists.

#include "built_in_rules.hpp"
#include "kernels/rule_kind.hpp"

#include <string>
#include <string_view>

namespace fusestep::detail {
namespace {

const RuleKind* built_in_kind(const Rule& rule) {
  for (const auto kind : built_in_rules) {
    if (kind()->name == rule.name()) return kind();
  }
  return nullptr;
}

}  // namespace

const RuleKind& kind_of(const Rule& rule) {
  const RuleKind* built_in = built_in_kind(rule);
  const std::string_view need =
      rule.name() == Muon::rule_name   ? ": it needs FUSESTEP_ENABLE_KOKKOS_KERNELS"
      : rule.name() == Soap::rule_name ? ": it needs FUSESTEP_ENABLE_KOKKOS_KERNELS and LAPACK"
                                       : "";
  if (rule.impl_custom_kind() == nullptr) {
    if (built_in != nullptr) return *built_in;
    throw Error("this build of FuseStep has no rule " + quote(rule.name()) + std::string(need));
  }
  // A checkpoint knows a rule by its name alone.
  if (built_in != nullptr || !need.empty() || rule.name().empty()) {
    throw Error("a rule of your own has the rule_name " + quote(rule.name()) +
                ", expected one that is not empty and that no built-in rule has");
  }
  return *rule.impl_custom_kind();
}

}  // namespace fusestep::detail
