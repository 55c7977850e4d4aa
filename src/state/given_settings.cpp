// SPDX-License-Identifier: Apache-2.0
#include "state/given_settings.hpp"

namespace fusestep::detail {
namespace {

void note_differences(const NamedNumbers& before, const NamedNumbers& after, NamedNumbers& set) {
  for (const auto& [name, value] : after) {
    if (before.at(name) != value) set.try_emplace(name, value);
  }
}

}  // namespace

NamedNumbers numbers_of(const StepSettings& settings) {
  NamedNumbers numbers;
  export_fields(step_settings_fields(), &settings, numbers);
  return numbers;
}

NamedNumbers numbers_of(const GroupEntry& group) {
  NamedNumbers numbers;
  export_fields(group.kind().fields, &group.rule.impl_settings(), numbers);
  export_fields(group_options_fields(), &group.options, numbers);
  if (group.options.has_average) export_fields(average_fields(), &group.options, numbers);
  return numbers;
}

void GivenSettings::note_change(const StepSettings& before, const StepSettings& after) {
  if (!are_options_closed_) note_differences(numbers_of(before), numbers_of(after), options_set_);
}

void GivenSettings::note_change(std::size_t group, const GroupEntry& before,
                                const GroupEntry& after) {
  if (group >= closed_groups_)
    note_differences(numbers_of(before), numbers_of(after), groups_[group].first_set);
}

}  // namespace fusestep::detail
