// SPDX-License-Identifier: Apache-2.0
#include "rules/registry.hpp"

#include <array>
#include <string>

// One line registers a rule: the function, in its own file, that describes it.
#define FUSESTEP_RULES(RULE) \
  RULE(adam_rule)            \
  RULE(amsgrad_rule)         \
  RULE(lion_rule)            \
  RULE(lamb_rule)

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
  throw Error("this build of FuseStep has no rule \"" + std::string(rule.name()) + '"');
}

}  // namespace fusestep::detail
