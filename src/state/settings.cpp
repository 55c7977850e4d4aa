// SPDX-License-Identifier: Apache-2.0
#include "state/settings.hpp"

#include "plan/layout.hpp"

#include <fusestep/error.hpp>

#include <tuple>

namespace fusestep::detail {

Fields step_settings_fields() {
  constexpr Limits growth{1, FLT_MAX, "a finite number of at least 1"};
  constexpr Limits any{-infinity, infinity, "a number"};
  constexpr Limits backoff{DBL_MIN, 1, "a number in (0, 1]"};
  static constexpr Field fields[] = {
      FUSESTEP_SETTING(StepSettings, clip_norm, clip_norm_limits),
      FUSESTEP_SETTING(StepSettings, measures, limits::flag),
      FUSESTEP_SETTING(StepSettings, scales_loss, limits::flag),
      FUSESTEP_SETTING(StepSettings, loss_scaling.initial, normal_float),
      FUSESTEP_SETTING(StepSettings, loss_scaling.dynamic, limits::flag),
      FUSESTEP_SETTING(StepSettings, loss_scaling.growth, growth),
      FUSESTEP_SETTING(StepSettings, loss_scaling.backoff, backoff),
      FUSESTEP_SETTING(StepSettings, loss_scaling.interval, limits::positive_count),
      FUSESTEP_SETTING(StepSettings, loss_scaling.hysteresis, limits::positive_count),
      FUSESTEP_SETTING(StepSettings, loss_scaling.floor, normal_float),
      FUSESTEP_SETTING(StepSettings, accumulation.calls, limits::positive_count),
      FUSESTEP_SETTING(StepSettings, accumulation.mean, limits::flag),
      FUSESTEP_SETTING(StepSettings, accumulation.in_gradient_type, limits::flag, true),
      FUSESTEP_SETTING(StepSettings, seed, any),
      FUSESTEP_SETTING(StepSettings, clip_eps, limits::non_negative)};
  return fields;
}

Fields group_options_fields() {
  constexpr Limits decay{0, 3, "constant, linear, cosine or polynomial"};
  constexpr Limits master{0, 3, "float32, remainder, stochastic_rounding or none"};
  constexpr Limits moments{0, 2, "full, int8 or bfloat16"};
  constexpr Limits lower{-infinity, DBL_MAX, "a number below infinity"};
  constexpr Limits upper{-DBL_MAX, infinity, "a number above -infinity"};
  static constexpr Field fields[] = {
      FUSESTEP_SETTING(GroupSettings, schedule.decay, decay),
      FUSESTEP_SETTING(GroupSettings, schedule.warmup_steps, limits::count),
      FUSESTEP_SETTING(GroupSettings, schedule.total_steps, limits::count),
      FUSESTEP_SETTING(GroupSettings, schedule.final_factor, limits::up_to_one),
      FUSESTEP_SETTING(GroupSettings, schedule.power, limits::positive),
      FUSESTEP_SETTING(GroupSettings, schedule.stable_steps, limits::count),
      FUSESTEP_SETTING(GroupSettings, lower_bound, lower),
      FUSESTEP_SETTING(GroupSettings, upper_bound, upper),
      FUSESTEP_SETTING(GroupSettings, master, master, true),
      FUSESTEP_SETTING(GroupSettings, moments, moments, true)};
  return fields;
}

Fields average_fields() {
  static constexpr Field fields[] = {
      FUSESTEP_SETTING(GroupSettings, average.decay, limits::up_to_one),
      FUSESTEP_SETTING(GroupSettings, average.warmup, limits::flag)};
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
  static constexpr Field fields[] = {FUSESTEP_SETTING(Counters, loss_scale, normal_float),
                                     FUSESTEP_SETTING(Counters, clean_steps, limits::count),
                                     FUSESTEP_SETTING(Counters, overflows_left, limits::count)};
  return fields;
}

StepSettings step_settings_of(const Options& options) {
  return {.clip_norm = options.clip_norm.value_or(infinity),
          .measures = options.clip_norm || options.loss_scaling || options.skip_non_finite,
          .scales_loss = options.loss_scaling.has_value(),
          .loss_scaling = options.loss_scaling.value_or(LossScaling{}),
          .accumulation = options.accumulation,
          .seed = options.seed,
          .clip_eps = options.clip_eps};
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

void GroupEntry::check() const {
  const std::string start = context();
  check_fields(start, kind().fields, &rule.impl_settings());
  check_fields(start, group_options_fields(), &options);
  check_fields(start, average_fields(), &options);
  if (options.lower_bound > options.upper_bound) {
    throw Error(start + "lower_bound is " + to_text(options.lower_bound) +
                ", expected at most upper_bound, " + to_text(options.upper_bound));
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
