// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/given_settings.hpp"

#include <optional>
#include <string>
#include <vector>

// Tells a setting that the run has changed, which a load restores, from one that the user has
// changed in the program since, which a load must not drop.

namespace fusestep::detail {

/// A line "name value" for each setting, and "name set value" for each that a call has changed.
/// The line "set before a load" says that the program made those calls before it tried to resume.
std::string text_of_given(const GivenSettings::Numbers& given);

/// What loading the file's settings would do to the program's.
class SettingChanges {
 public:
  /// Adds those of the options or of one group. `given_then` is the file's `text_of_given`.
  void add(const std::string& context, const NamedNumbers& program, const NamedNumbers& file,
           const GivenSettings::Numbers& given, const std::optional<std::string>& given_then);

  [[nodiscard]] const std::vector<std::string>& replaced() const { return replaced_; }
  /// Throws if a change of the program would be lost.
  void refuse_conflicts() const;

 private:
  std::vector<std::string> replaced_;
  std::vector<std::string> conflicts_;
};

}  // namespace fusestep::detail
