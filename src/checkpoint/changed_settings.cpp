// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/changed_settings.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>

namespace fusestep::detail {
namespace {

constexpr const char* before_load = "set before a load\n";

std::string line_of(const std::string& name, const char* verb, Number value) {
  return name + verb + to_text(value) + '\n';
}

bool program_has_changed(const std::string& name, const GivenSettings::Numbers& given,
                         const std::string& given_then) {
  const std::string lines = '\n' + given_then;
  const auto has = [&](const std::string& start) {
    return lines.find('\n' + start) != std::string::npos;
  };
  const auto set = given.first_set.find(name);
  if (has(name + ' ') && !has(line_of(name, " ", given.at_start.at(name)))) return true;
  if (set != given.first_set.end()) return !has(line_of(name, " set ", set->second));
  return has(name + " set ") && has(before_load);
}

std::string describe(const std::string& name, Number file, Number program) {
  const auto text = [&](Number value) -> std::string {
    if (name == "clip_norm" && value == Number(infinity)) return "not set";
    if (name != "schedule.decay") return to_text(value);
    return std::array{"constant", "linear", "cosine", "polynomial"}.at(
        std::get<std::int64_t>(value));
  };
  return (name == "measures" ? "skip_non_finite" : name) + " is " + text(program) +
         " in the program and " + text(file) + " in the file";
}

}  // namespace

std::string text_of_given(const GivenSettings::Numbers& given) {
  std::string text;
  for (const auto& [name, value] : given.at_start) text += line_of(name, " ", value);
  for (const auto& [name, value] : given.first_set) text += line_of(name, " set ", value);
  if (given.precede_load && !given.first_set.empty()) text += before_load;
  return text;
}

void SettingChanges::add(const std::string& context, const NamedNumbers& program,
                         const NamedNumbers& file, const GivenSettings::Numbers& given,
                         const std::optional<std::string>& given_then) {
  for (const auto& [name, ours] : program) {
    if (file.at(name) == ours) continue;
    if (name == "measures" && file.at("clip_norm") != program.at("clip_norm"))
      continue;  // it follows
    replaced_.push_back(context + describe(name, file.at(name), ours));
    if (given_then && program_has_changed(name, given, *given_then))
      conflicts_.push_back(replaced_.back());
  }
}

void SettingChanges::refuse_conflicts() const {
  if (conflicts_.empty()) return;
  constexpr std::size_t most = 10;
  std::string text = "the program's settings have changed since this file was saved: ";
  for (std::size_t k = 0; k < std::min(most, conflicts_.size()); ++k) text += conflicts_[k] + "; ";
  if (conflicts_.size() > most)
    text += "and " + std::to_string(conflicts_.size() - most) + " more; ";
  throw Error(text +
              "set keep_settings to true to use the program's, or to false (take_settings in C "
              "and Fortran) to use the file's");
}

}  // namespace fusestep::detail
