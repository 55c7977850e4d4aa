// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/scalars.hpp"

#include "search/search.hpp"
#include "step/guards.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <utility>

namespace fusestep::detail {
namespace {

// A file that lacks one of these settings implies this value.
NamedNumbers implied_options() { return {{"clip_eps", 1e-6}}; }
NamedNumbers implied_settings(const GroupEntry& group) {
  NamedNumbers implied = zeros_of_tables(group.kind().fields);
  implied.emplace("schedule.stable_steps", std::int64_t{0});
  if (group.kind().former_settings != nullptr) implied.merge(group.kind().former_settings());
  return implied;
}

/// Adds the implied values that are missing. An empty set stays empty: it means that the program
/// keeps its own settings.
NamedNumbers completed(NamedNumbers numbers, NamedNumbers implied) {
  if (!numbers.empty()) numbers.merge(implied);
  return numbers;
}

}  // namespace

Scalars export_scalars(OptimizerState& state) {
  Scalars scalars{.in_window = fold_window(state)};
  const Counters counters = state.read_control().counters;
  if (state.search) {
    if (counters.window_calls > 0) state.search->fold_loss(state);
    export_fields(search_fields(), &state.search->numbers, scalars.search);
  }
  scalars.settings = numbers_of(state.settings);
  export_fields(counters_fields(), &counters, scalars.counters);
  if (state.settings.scales_loss)
    export_fields(scaler_counters_fields(), &counters, scalars.counters);
  for (const GroupEntry& group : state.list.groups()) {
    // Most of a long table of settings is zeros.
    std::erase_if(scalars.groups.emplace_back(numbers_of(group)),
                  [implied = implied_settings(group)](const auto& entry) {
                    return std::ranges::count(implied, entry) > 0;
                  });
  }
  scalars.progress = state.tables.progress.read(state.device);
  return scalars;
}

Restoration prepare_restoration(const OptimizerState& state, const Scalars& scalars) {
  Restoration restoration{.control = {.settings = state.settings,
                                      .counters = state.read_control().counters,
                                      .alarms = reinterpret_cast<Alarms*>(state.alarms.get())},
                          .groups = state.list.groups(),
                          .in_window = scalars.in_window};
  StepSettings& settings = restoration.control.settings;
  Counters& counters = restoration.control.counters;
  import_fields("option ", step_settings_fields(), completed(scalars.settings, implied_options()),
                &settings);
  check_step_settings(settings);
  // The program multiplies its loss by the scale or it does not, and no file can change that.
  if (settings.scales_loss != state.settings.scales_loss) {
    throw Error(std::string("only the ") + (settings.scales_loss ? "file" : "program") +
                " has loss_scaling (keep_settings accepts that)");
  }
  counters.window_scale = counters.skipped_scale = 0;  // earlier releases' files lack these
  counters.futile_skips = 0;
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
  if (counters.window_calls > 0 && state.distribution().clips_before_reduction) {
    throw Error("an accumulation window is open, expected none with clip_before_reduction");
  }

  for (std::size_t index = 0; index < scalars.groups.size(); ++index) {
    GroupEntry& group = restoration.groups.at(index);
    const NamedNumbers numbers = completed(scalars.groups[index], implied_settings(group));
    import_fields(group.context(), group.kind().fields, numbers, &group.rule.impl_settings());
    import_fields(group.context(), group_options_fields(), numbers, &group.options);
    import_fields(group.context(), average_fields(), numbers, &group.options);
    group.check();
  }

  restoration.progress.resize(state.list.tensors().size());
  restoration.in_window.resize(counters.window_calls > 0 ? state.list.tensors().size() : 0);
  for (std::size_t tensor = 0; tensor < restoration.progress.size(); ++tensor) {
    const Progress& given = scalars.progress.at(tensor);
    Progress& progress = restoration.progress[tensor];
    progress.steps = given.steps;
    progress.noise_key = given.noise_key;
    progress.following = given.following;
    check_number(state.list.tensors()[tensor].context(), "the step count", given.steps,
                 limits::count);
  }

  if (!state.window.exists && (settings.accumulation.calls > 1 || counters.window_calls > 0)) {
    restoration.records = state.tables.tensors.read(state.device);
    for (const StateBuffers& buffers : state.buffers) {
      restoration.new_windows.push_back(
          state.needs_window(buffers) ? allocate_window(state.device, buffers, restoration.records)
                                      : Buffer());
    }
  }
  return restoration;
}

void restore(OptimizerState& state, Restoration restoration) {
  state.settings = restoration.control.settings;
  if (restoration.control.counters.steps > 0) state.watches_gradients = false;
  restoration.control.watch = {.steps_left = GradientWatch::steps};
  forget_alarms(state);
  state.window.exists = state.window.exists || restoration.control.counters.window_calls > 0 ||
                        state.settings.accumulation.calls > 1;
  for (std::size_t index = 0; index < restoration.new_windows.size(); ++index) {
    state.buffers[index].window = std::move(restoration.new_windows[index]);
  }
  state.window.calls = restoration.control.counters.window_calls;
  state.window.next = restoration.control.next;
  state.window.had_overflow_flag = false;
  reopen_window(state, restoration.in_window, restoration.progress);

  std::vector<GroupRecord> groups;
  for (const GroupEntry& group : restoration.groups) {
    state.list.replace_group(groups.size(), group);
    groups.push_back(group.record());
  }
  state.tables.groups.write(state.device, 0, groups);
  state.tables.tensors.write(state.device, 0, restoration.records);
  state.tables.progress.write(state.device, 0, restoration.progress);
  state.tables.control.write(state.device, 0, std::span(&restoration.control, 1));
}

}  // namespace fusestep::detail
