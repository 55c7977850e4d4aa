// SPDX-License-Identifier: Apache-2.0
#include "state/settings.hpp"

#include "plan/layout.hpp"

#include <fusestep/error.hpp>

#include <tuple>

namespace fusestep::detail {

Fields step_settings_fields() {
  static constexpr auto fields = Declared<StepSettings>::settings();
  return fields;
}

Fields group_options_fields() {
  static constexpr auto fields = Declared<GroupSettings>::settings();
  return fields;
}

Fields average_fields() {
  static constexpr auto fields = Declared<GroupSettings>::average_settings();
  return fields;
}

Fields counters_fields() {
  constexpr Limits scale{0, DBL_MAX, "a finite number of at least 0"};
  static constexpr Field fields[] = {FUSESTEP_SETTING(Counters, steps, limits::count),
                                     FUSESTEP_SETTING(Counters, skips, limits::count),
                                     FUSESTEP_SETTING(Counters, window_calls, limits::count),
                                     FUSESTEP_SETTING(Counters, window_overflow, limits::flag),
                                     FUSESTEP_SETTING(Counters, window_scale, scale),
                                     FUSESTEP_SETTING(Counters, futile_skips, limits::count),
                                     FUSESTEP_SETTING(Counters, skipped_scale, scale)};
  return fields;
}

Fields scaler_counters_fields() {
  static constexpr Field fields[] = {FUSESTEP_SETTING(Counters, loss_scale, limits::normal_float),
                                     FUSESTEP_SETTING(Counters, clean_steps, limits::count),
                                     FUSESTEP_SETTING(Counters, overflows_left, limits::count)};
  return fields;
}

StepSettings step_settings_of(const Options& options) {
  StepSettings settings = flattened(options);
  settings.measures = options.clip_norm || options.loss_scaling || options.skip_non_finite;
  return settings;
}

void check_step_settings(const StepSettings& settings) {
  check_fields("option ", step_settings_fields(), &settings);
  const LossScaling& scaling = settings.loss_scaling;
  if (scaling.dynamic && scaling.initial < scaling.floor) {
    throw Error("option loss_scaling.initial is " + to_text(scaling.initial) +
                ", expected at least loss_scaling.floor, " + to_text(scaling.floor));
  }
}

std::string GroupEntry::context() const { return "group " + quote(name) + ": "; }

std::string GroupEntry::describe() const {
  return context() + "the rule is " + std::string(rule.name()) + '\n' +
         describe_fields(context(), kind().fields, &rule.impl_settings()) +
         describe_fields(context(), group_options_fields(), &options) +
         (options.has_average ? describe_fields(context(), average_fields(), &options)
                              : context() + "there is no average\n") +
         (options.master_follows_weight ? "" : context() + "master_follows_weight is off\n") +
         (maximizes ? context() + "maximize is set\n" : "");
}

void GroupEntry::refuse_in_search(const std::string& start, std::string_view what) const {
  throw Error(
      start + std::string(what) + " is refused with the rule " + std::string(rule.name()) +
      (what.ends_with("_bound") ? "; lbfgs takes bounds" : ", which searches for its steps"));
}

void GroupEntry::check() const {
  const std::string start = context();
  if (const std::optional<SearchSettings> settings = search()) {
    if (options.schedule.decay != Decay::constant || options.schedule.warmup_steps > 0)
      refuse_in_search(start, "a schedule");
    if (options.has_average) refuse_in_search(start, "an average");
    if (options.moments != Moments::full) refuse_in_search(start, "moments");
    if (settings->is_dense && options.lower_bound > -infinity)
      refuse_in_search(start, "lower_bound");
    if (settings->is_dense && options.upper_bound < infinity)
      refuse_in_search(start, "upper_bound");
  }
  check_fields(start, kind().fields, &rule.impl_settings());
  check_fields(start, group_options_fields(), &options);
  check_fields(start, average_fields(), &options);
  if (options.lower_bound > options.upper_bound) {
    throw Error(start + "lower_bound is " + to_text(options.lower_bound) +
                ", expected at most upper_bound, " + to_text(options.upper_bound));
  }
  if (options.has_average && kind().has_own_average) {
    throw Error(start + "an average is given, expected none: the rule " + std::string(rule.name()) +
                " has its own, which swap_averages gives");
  }
  const Schedule& schedule = options.schedule;
  if (schedule.decay != Decay::constant &&
      schedule.total_steps - schedule.warmup_steps <= schedule.stable_steps) {
    throw Error(start + "schedule.total_steps is " + to_text(schedule.total_steps) +
                ", expected more than schedule.warmup_steps, " + to_text(schedule.warmup_steps) +
                (schedule.stable_steps == 0
                     ? ""
                     : ", plus schedule.stable_steps, " + to_text(schedule.stable_steps)));
  }
}

void GroupEntry::check_schedule_applies() const {
  const Schedule& schedule = options.schedule;
  if (schedule.decay != Decay::constant || schedule.total_steps == 0 ||
      schedule.final_factor == 0 || schedule.final_factor == 1) {
    return;
  }
  throw Error(context() + "schedule.final_factor is " + to_text(schedule.final_factor) +
              " at schedule.total_steps " + to_text(schedule.total_steps) +
              ", but schedule.decay is constant, expected linear, cosine or polynomial");
}

void GroupEntry::check_change_from(const GroupEntry& before) const {
  if (!rule.impl_is_same_rule(before.rule)) {
    const bool shares_name = rule.name() == before.rule.name();
    throw Error(
        context() + "the rule is " + std::string(rule.name()) + ", expected " +
        (shares_name ? "the struct that it was given as" : std::string(before.rule.name())) +
        ": it cannot change in a live optimizer");
  }
  check();
  const auto end_of = [](const Schedule& each) {
    return std::tuple(each.decay, each.total_steps, each.final_factor);
  };
  if (end_of(options.schedule) != end_of(before.options.schedule)) check_schedule_applies();
  check_fixed_fields_kept(context(), kind().fields, &before.rule.impl_settings(),
                          &rule.impl_settings());
  check_fixed_fields_kept(context(), group_options_fields(), &before.options, &options);
  if (options.master_follows_weight != before.options.master_follows_weight) {
    throw Error(context() + "master_follows_weight cannot change in a live optimizer");
  }
  if (options.has_average != before.options.has_average) {
    throw Error(context() +
                (options.has_average ? "an average is given, expected none"
                                     : "no average is given, expected one") +
                ": that cannot change in a live optimizer");
  }
}

}  // namespace fusestep::detail
