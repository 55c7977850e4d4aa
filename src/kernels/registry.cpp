// SPDX-License-Identifier: Apache-2.0
// Finds a rule among the built-in ones, which kernels/CMakeLists.txt lists.

#include "built_in_rules.hpp"
#include "kernels/rule_kind.hpp"

#include <string>

namespace fusestep::detail {
namespace {

/// A rule whose state depends on a flag is registered twice: without that flag, then with it.
int variant_of(const RuleKind& kind, const Rule& rule) {
  for (const Field& field : kind.fields) {
    if (field.fixed) return rule.impl_settings().bytes[field.offset] == std::byte{0} ? 0 : 1;
  }
  return 0;
}

const RuleKind* built_in_kind(const Rule& rule) {
  for (int variant = 0; const auto kind : built_in_rules) {
    if (kind()->name == rule.name() && variant++ == variant_of(*kind(), rule)) return kind();
  }
  return nullptr;
}

}  // namespace

const RuleKind& kind_of(const Rule& rule) {
  const RuleKind* built_in = built_in_kind(rule);
  const bool is_muon = rule.name() == Muon::rule_name;
  if (rule.impl_custom_kind() == nullptr) {
    if (built_in != nullptr) return *built_in;
    throw Error("this build of FuseStep has no rule " + quote(rule.name()) +
                (is_muon ? ": it needs FUSESTEP_ENABLE_KOKKOS_KERNELS" : ""));
  }
  // A checkpoint knows a rule by its name alone.
  if (built_in != nullptr || is_muon || rule.name().empty()) {
    throw Error("a rule of your own has the rule_name " + quote(rule.name()) +
                ", expected one that is not empty and that no built-in rule has");
  }
  return *rule.impl_custom_kind();
}

}  // namespace fusestep::detail
