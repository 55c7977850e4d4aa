// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/rule_kind.hpp"
#include "kernels/tables.hpp"
#include "settings/fields.hpp"

#include <fusestep/group.hpp>
#include <fusestep/options.hpp>

#include <limits>
#include <optional>
#include <string>

namespace fusestep::detail {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

Fields step_settings_fields();
Fields group_options_fields();
/// The options that count only with an average.
Fields average_fields();
Fields counters_fields();
/// The counters that exist only with loss scaling.
Fields scaler_counters_fields();

StepSettings step_settings_of(const Options& options);
void check_step_settings(const StepSettings& settings);

/// A group without its tensors.
struct GroupEntry {
  std::string name;
  Rule rule;
  GroupSettings options;
  DeviceScalar lr{};  ///< see GroupRecord
  bool maximizes = false;

  [[nodiscard]] const RuleKind& kind() const { return kind_of(rule); }
  [[nodiscard]] std::optional<SearchSettings> search() const {
    const auto of = kind().search;
    return of == nullptr ? std::nullopt : std::optional(of(rule.impl_settings()));
  }
  [[nodiscard]] GroupRecord record() const {
    return {rule.impl_settings(), options, lr, maximizes ? 1 : 0};
  }
  /// How a message about the group begins.
  [[nodiscard]] std::string context() const;
  [[nodiscard]] std::string describe() const;

  void check() const;
  /// For something that makes no sense with this group's rule, which searches.
  [[noreturn]] void refuse_in_search(const std::string& start, std::string_view what) const;
  /// Throws for an end of the schedule that is never reached. A file may hold such a schedule.
  void check_schedule_applies() const;
  /// Runs `check`, and also throws unless the live group `before` may be changed into this one.
  void check_change_from(const GroupEntry& before) const;
};

}  // namespace fusestep::detail
