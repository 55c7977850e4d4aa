// SPDX-License-Identifier: Apache-2.0
// An optimizer's settings and counts as named numbers, and back.

#include "step/engine.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <utility>

namespace fusestep::detail {

Engine::Scalars Engine::export_scalars() {
  Scalars scalars{.in_window = fold_window()};
  const Counters counters = read_control().counters;
  export_fields(step_settings_fields(), &settings_, scalars.settings);
  export_fields(counters_fields(), &counters, scalars.counters);
  if (settings_.scales_loss) export_fields(scaler_counters_fields(), &counters, scalars.counters);
  for (const GroupEntry& group : catalog_.groups()) {
    NamedNumbers& numbers = scalars.groups.emplace_back();
    export_fields(group.kind().fields, &group.rule.impl_settings(), numbers);
    export_fields(group_options_fields(), &group.options, numbers);
  }
  for (const Progress& progress : tables_.progress.read(device_)) {
    scalars.step_counts.push_back(progress.steps);
  }
  return scalars;
}

Engine::Restoration Engine::prepare_restoration(const Scalars& scalars) const {
  Restoration restoration{.control = {.settings = settings_, .counters = read_control().counters},
                          .groups = catalog_.groups(),
                          .in_window = scalars.in_window};
  StepSettings& settings = restoration.control.settings;
  Counters& counters = restoration.control.counters;
  import_fields("option ", step_settings_fields(), scalars.settings, &settings);
  check_step_settings(settings);
  // The program multiplies its loss by the scale or it does not, and no file can change that.
  if (settings.scales_loss != settings_.scales_loss) {
    throw Error(std::string("only the ") + (settings.scales_loss ? "file" : "program") +
                " has loss_scaling (keep_settings accepts that)");
  }
  import_fields("counter ", counters_fields(), scalars.counters, &counters);
  // A fixed scale is a setting: the program may multiply its loss by a constant of its own.
  const bool keeps_fixed_scale = scalars.settings.empty() && !settings.loss_scaling.dynamic;
  if (!settings.scales_loss) {
    counters.loss_scale = 1;
  } else if (!keeps_fixed_scale) {
    import_fields("counter ", scaler_counters_fields(), scalars.counters, &counters);
  }
  const auto stored = scalars.counters.find("loss_scale");
  const Number window_scale = stored == scalars.counters.end() ? Number(1.0) : stored->second;
  if (counters.window_calls > 0 && window_scale != Number(counters.loss_scale)) {
    throw Error("the file's open window holds sums at loss scale " + to_text(window_scale) +
                ", expected the program's " + to_text(counters.loss_scale) + " with keep_settings");
  }
  if (counters.window_calls > 0 && role_.clips_before_reduction) {
    throw Error("an accumulation window is open, expected none with clip_before_reduction");
  }

  for (std::size_t index = 0; index < scalars.groups.size(); ++index) {
    GroupEntry& group = restoration.groups.at(index);
    const NamedNumbers& numbers = scalars.groups[index];
    import_fields(group.context(), group.kind().fields, numbers, &group.rule.impl_settings());
    import_fields(group.context(), group_options_fields(), numbers, &group.options);
    group.check();
  }

  restoration.progress.resize(catalog_.tensors().size());
  restoration.in_window.resize(counters.window_calls > 0 ? catalog_.tensors().size() : 0);
  for (std::size_t tensor = 0; tensor < restoration.progress.size(); ++tensor) {
    restoration.progress[tensor].steps = scalars.step_counts.at(tensor);
    check_number(catalog_.tensors()[tensor].context(), "the step count",
                 scalars.step_counts[tensor], limits::count);
  }

  if (!has_windows_ && (settings.accumulation.calls > 1 || counters.window_calls > 0)) {
    restoration.records = tables_.tensors.read(device_);
    for (const Store& store : stores_) {
      restoration.new_windows.push_back(make_window(device_, store, restoration.records));
    }
  }
  return restoration;
}

void Engine::restore(Restoration restoration) {
  settings_ = restoration.control.settings;
  const bool window_is_open = restoration.control.counters.window_calls > 0;
  has_windows_ = has_windows_ || window_is_open || settings_.accumulation.calls > 1;
  awaits_apply_ = false;
  folded_.clear();
  if (role_.reduces_gradients) folded_ = restoration.in_window;

  for (std::size_t index = 0; index < stores_.size(); ++index) {
    Store& store = stores_[index];
    if (!restoration.new_windows.empty()) store.window = std::move(restoration.new_windows[index]);
    if (!window_is_open) continue;
    if (is_reduced(store)) {
      device_.zero(store.reduced.get(), store.reduced_bytes());
      continue;
    }
    device_.zero(store.window.get(), store.window_bytes());
    for (const std::size_t tensor : store.tensors) {
      restoration.progress[tensor].in_window = restoration.in_window[tensor] != 0;
    }
  }

  std::vector<GroupRecord> groups;
  for (const GroupEntry& group : restoration.groups) {
    catalog_.replace_group(groups.size(), group);
    groups.push_back(group.record());
  }
  tables_.groups.write(device_, 0, groups);
  tables_.tensors.write(device_, 0, restoration.records);
  tables_.progress.write(device_, 0, restoration.progress);
  tables_.control.write(device_, 0, std::span(&restoration.control, 1));
}

}  // namespace fusestep::detail
