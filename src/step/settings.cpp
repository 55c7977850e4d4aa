// SPDX-License-Identifier: Apache-2.0
#include "step/settings.hpp"

#include "step/shape.hpp"

#include <fusestep/error.hpp>

namespace fusestep::detail {

Fields step_settings_fields() {
  constexpr Limits backoff{limits::tiny, 1, "a number in (0, 1]"};
  static constexpr Field fields[] = {
      FUSESTEP_FIELD(StepSettings, clip_norm, limits::threshold),
      FUSESTEP_FIELD(StepSettings, measures, limits::flag),
      FUSESTEP_FIELD(StepSettings, scales_loss, limits::flag),
      FUSESTEP_FIELD(StepSettings, loss_scaling.initial, limits::scale),
      FUSESTEP_FIELD(StepSettings, loss_scaling.dynamic, limits::flag),
      FUSESTEP_FIELD(StepSettings, loss_scaling.growth, limits::at_least_one),
      FUSESTEP_FIELD(StepSettings, loss_scaling.backoff, backoff),
      FUSESTEP_FIELD(StepSettings, loss_scaling.interval, limits::positive_count),
      FUSESTEP_FIELD(StepSettings, loss_scaling.hysteresis, limits::positive_count),
      FUSESTEP_FIELD(StepSettings, loss_scaling.floor, limits::scale),
      FUSESTEP_FIELD(StepSettings, accumulation.calls, limits::positive_count),
      FUSESTEP_FIELD(StepSettings, accumulation.mean, limits::flag),
      FUSESTEP_FIELD(StepSettings, accumulation.in_gradient_type, limits::flag, true),
      FUSESTEP_FIELD(StepSettings, seed, limits::any)};
  return fields;
}

Fields group_options_fields() {
  constexpr Limits decay{0, 3, "a value of fusestep::Decay"};
  constexpr Limits master{0, 3, "a value of fusestep::Master"};
  constexpr Limits lower{-limits::infinity, limits::huge, "a number below infinity"};
  constexpr Limits upper{-limits::huge, limits::infinity, "a number above -infinity"};
  static constexpr Field fields[] = {
      FUSESTEP_FIELD(GroupOptions, schedule.decay, decay),
      FUSESTEP_FIELD(GroupOptions, schedule.warmup_steps, limits::count),
      FUSESTEP_FIELD(GroupOptions, schedule.total_steps, limits::count),
      FUSESTEP_FIELD(GroupOptions, schedule.final_factor, limits::up_to_one),
      FUSESTEP_FIELD(GroupOptions, schedule.power, limits::positive),
      FUSESTEP_FIELD(GroupOptions, lower_bound, lower),
      FUSESTEP_FIELD(GroupOptions, upper_bound, upper),
      FUSESTEP_FIELD(GroupOptions, master, master, true),
      FUSESTEP_FIELD(GroupOptions, moments, limits::flag, true)};
  return fields;
}

Fields counters_fields() {
  static constexpr Field fields[] = {FUSESTEP_FIELD(Counters, steps, limits::count),
                                     FUSESTEP_FIELD(Counters, skips, limits::count),
                                     FUSESTEP_FIELD(Counters, window_calls, limits::count),
                                     FUSESTEP_FIELD(Counters, window_overflow, limits::flag)};
  return fields;
}

Fields scaler_counters_fields() {
  static constexpr Field fields[] = {FUSESTEP_FIELD(Counters, loss_scale, limits::scale),
                                     FUSESTEP_FIELD(Counters, clean_steps, limits::count),
                                     FUSESTEP_FIELD(Counters, overflows_left, limits::count)};
  return fields;
}

StepSettings step_settings_of(const Options& options) {
  return {.clip_norm = options.clip_norm.value_or(limits::infinity),
          .measures = options.clip_norm || options.loss_scaling || options.skip_non_finite,
          .scales_loss = options.loss_scaling.has_value(),
          .loss_scaling = options.loss_scaling.value_or(LossScaling{}),
          .accumulation = options.accumulation,
          .seed = options.seed};
}

void check_step_settings(const StepSettings& settings) {
  check_fields("option ", step_settings_fields(), &settings);
  const LossScaling& scaling = settings.loss_scaling;
  if (scaling.dynamic && scaling.initial < scaling.floor) {
    throw Error("option loss_scaling.initial is " + to_text(scaling.initial) +
                ", expected at least loss_scaling.floor, " + to_text(scaling.floor));
  }
}

const RuleKind& GroupEntry::kind() const {
  return rule_kinds()[static_cast<std::size_t>(kind_of(rule))];
}

std::string GroupEntry::context() const { return "group " + quote(name) + ": "; }

std::string GroupEntry::describe() const {
  return context() + "the rule is " + std::string(rule.name()) + '\n' +
         describe_fields(context(), kind().fields, &rule.impl_settings()) +
         describe_fields(context(), group_options_fields(), &options);
}

void GroupEntry::check() const {
  const std::string start = context();
  check_fields(start, kind().fields, &rule.impl_settings());
  check_fields(start, group_options_fields(), &options);
  if (options.lower_bound > options.upper_bound) {
    throw Error(start + "lower_bound is " + to_text(options.lower_bound) +
                ", expected at most upper_bound, " + to_text(options.upper_bound));
  }
  const Schedule& schedule = options.schedule;
  if (schedule.decay != Decay::constant && schedule.total_steps <= schedule.warmup_steps) {
    throw Error(start + "schedule.total_steps is " + to_text(schedule.total_steps) +
                ", expected more than schedule.warmup_steps, " + to_text(schedule.warmup_steps));
  }
}

void GroupEntry::check_change_from(const GroupEntry& before) const {
  if (rule.name() != before.rule.name()) {
    throw Error(context() + "the rule is " + std::string(rule.name()) + ", expected " +
                std::string(before.rule.name()) + ": it cannot change in a live optimizer");
  }
  check();
  check_fixed_fields_kept(context(), kind().fields, &before.rule.impl_settings(),
                          &rule.impl_settings());
  check_fixed_fields_kept(context(), group_options_fields(), &before.options, &options);
}

}  // namespace fusestep::detail
