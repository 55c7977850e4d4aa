// SPDX-License-Identifier: Apache-2.0
#include "rules/registry.hpp"

#include <fusestep/config.hpp>

#include <array>
#include <string>

#if FUSESTEP_HAS_KOKKOS_KERNELS
#define FUSESTEP_IF_KOKKOS_KERNELS(...) __VA_ARGS__
#else
#define FUSESTEP_IF_KOKKOS_KERNELS(...)
#endif

// One line registers a rule: the function, in its own file, that describes it.
#define FUSESTEP_RULES(RULE) \
  RULE(adam_rule)            \
  RULE(amsgrad_rule)         \
  RULE(lion_rule)            \
  RULE(lamb_rule)            \
  RULE(sgd_rule)             \
  FUSESTEP_IF_KOKKOS_KERNELS(RULE(muon_rule))

namespace fusestep::detail {

#define FUSESTEP_DECLARE(rule) RuleKind rule();
FUSESTEP_RULES(FUSESTEP_DECLARE)

std::span<const RuleKind> rule_kinds() {
#define FUSESTEP_CALL(rule) rule(),
  static const std::array kinds{FUSESTEP_RULES(FUSESTEP_CALL)};
  return kinds;
}

int kind_of(const Rule& rule) {
  int index = 0;
  for (const RuleKind& kind : rule_kinds()) {
    if (kind.name == rule.name() && kind.serves(rule)) return index;
    ++index;
  }
  throw Error("this build of FuseStep has no rule \"" + std::string(rule.name()) + '"' +
              (rule.name() == Muon::rule_name ? ": it needs FUSESTEP_ENABLE_KOKKOS_KERNELS" : ""));
}

}  // namespace fusestep::detail
