// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/settings.hpp"

#include <cstddef>
#include <optional>
#include <vector>

namespace fusestep::detail {

NamedNumbers numbers_of(const StepSettings& settings);
/// The rule's settings and the group's options.
NamedNumbers numbers_of(const GroupEntry& group);

/// The settings that a program gives before it trains. A restart of the same program gives them
/// again, however the run has changed them since. So they tell a load whether the program changed.
class GivenSettings {
 public:
  struct Numbers {
    NamedNumbers at_start{};   ///< those of the constructor or of `add_group`
    NamedNumbers first_set{};  ///< the first value that a call gave, before any step or load
    /// Whether those calls came before a load. Others may be missing from a job that resumes.
    bool precede_load = false;
  };

  void add_options(const StepSettings& settings) { options_ = settings; }
  void add_group(const GroupEntry& group) { groups_.push_back({group}); }
  void note_change(const StepSettings& before, const StepSettings& after);
  void note_change(std::size_t group, const GroupEntry& before, const GroupEntry& after);
  /// Later changes to the options and the present groups belong to the run.
  void close() {
    are_options_closed_ = true;
    closed_groups_ = groups_.size();
  }
  void close_for_load() {
    if (!are_options_closed_) groups_before_load_ = groups_.size();
    close();
  }

  [[nodiscard]] Numbers of_options() const {
    return {numbers_of(options_), options_set_, groups_before_load_.has_value()};
  }
  [[nodiscard]] Numbers of_group(std::size_t group) const {
    return {numbers_of(groups_[group].entry), groups_[group].first_set,
            group < groups_before_load_.value_or(0)};
  }

 private:
  struct Group {
    GroupEntry entry;
    NamedNumbers first_set{};
  };

  StepSettings options_{};
  NamedNumbers options_set_;
  std::vector<Group> groups_;
  bool are_options_closed_ = false;
  std::size_t closed_groups_ = 0;
  std::optional<std::size_t> groups_before_load_;  ///< if a load came before the first step
};

}  // namespace fusestep::detail
