// SPDX-License-Identifier: Apache-2.0
#pragma once

// The options as kernels can read them, which is without std::optional, and the lists by which
// they and the built-in rules' settings are checked, compared between ranks and saved.

#include <fusestep/group.hpp>
#include <fusestep/options.hpp>
#include <fusestep/rule_declaration.hpp>

#include <array>
#include <cfloat>
#include <cmath>
#include <limits>
#include <optional>

namespace fusestep::detail {

// begin generated in_cpp.flat_structs
struct GroupSettings {
  Schedule schedule{};
  double lower_bound = -std::numeric_limits<double>::infinity();
  double upper_bound = std::numeric_limits<double>::infinity();
  Master master = Master::float32;
  Moments moments = Moments::full;
  bool has_average = false;
  Average average{};
  bool master_follows_weight = true;
};

inline GroupSettings flattened(const GroupOptions& options) {
  return {options.schedule,
          options.lower_bound,
          options.upper_bound,
          options.master,
          options.moments,
          options.average.has_value(),
          options.average.value_or(Average{}),
          options.master_follows_weight};
}

inline GroupOptions unflattened(const GroupSettings& flat) {
  return {flat.schedule,
          flat.lower_bound,
          flat.upper_bound,
          flat.master,
          flat.moments,
          flat.has_average ? std::optional(flat.average) : std::nullopt,
          flat.master_follows_weight};
}

struct StepSettings {
  double clip_norm = std::numeric_limits<double>::infinity();
  bool scales_loss = false;
  LossScaling loss_scaling{};
  bool measures = false;
  Accumulation accumulation{};
  std::uint64_t seed = 0;
  double clip_eps = 0;
};

inline StepSettings flattened(const Options& options) {
  return {options.clip_norm.value_or(std::numeric_limits<double>::infinity()),
          options.loss_scaling.has_value(),
          options.loss_scaling.value_or(LossScaling{}),
          options.skip_non_finite,
          options.accumulation,
          options.seed,
          options.clip_eps};
}

inline Options unflattened(const StepSettings& flat) {
  return {flat.clip_norm != std::numeric_limits<double>::infinity() ? std::optional(flat.clip_norm)
                                                                    : std::nullopt,
          flat.scales_loss ? std::optional(flat.loss_scaling) : std::nullopt,
          flat.measures,
          flat.accumulation,
          flat.seed,
          flat.clip_eps};
}

// end generated

/// A struct of settings with the list of its fields.
template <class Settings>
struct Declared;

// begin generated in_cpp.settings
template <>
struct Declared<GroupSettings> : GroupSettings {
  static constexpr auto settings() {
    return std::array{
        FUSESTEP_SETTING(GroupSettings, schedule.decay,
                         Limits{0, 3, "constant, linear, cosine or polynomial"}),
        FUSESTEP_SETTING(GroupSettings, schedule.warmup_steps, limits::count),
        FUSESTEP_SETTING(GroupSettings, schedule.total_steps, limits::count),
        FUSESTEP_SETTING(GroupSettings, schedule.final_factor, limits::up_to_one),
        FUSESTEP_SETTING(GroupSettings, schedule.power, limits::positive),
        FUSESTEP_SETTING(GroupSettings, schedule.stable_steps, limits::count),
        FUSESTEP_SETTING(GroupSettings, lower_bound,
                         Limits{-HUGE_VAL, DBL_MAX, "a number below infinity"}),
        FUSESTEP_SETTING(GroupSettings, upper_bound,
                         Limits{-DBL_MAX, HUGE_VAL, "a number above -infinity"}),
        FUSESTEP_SETTING(GroupSettings, master,
                         Limits{0, 3, "float32, remainder, stochastic_rounding or none"}, true),
        FUSESTEP_SETTING(GroupSettings, moments, Limits{0, 2, "full, int8 or bfloat16"}, true)};
  }
  static constexpr auto average_settings() {
    return std::array{FUSESTEP_SETTING(GroupSettings, average.decay, limits::up_to_one),
                      FUSESTEP_SETTING(GroupSettings, average.warmup, limits::flag)};
  }
};

template <>
struct Declared<StepSettings> : StepSettings {
  static constexpr auto settings() {
    return std::array{
        FUSESTEP_SETTING(StepSettings, clip_norm, Limits{DBL_MIN, HUGE_VAL, "a number above 0"}),
        FUSESTEP_SETTING(StepSettings, scales_loss, limits::flag),
        FUSESTEP_SETTING(StepSettings, loss_scaling.initial, limits::normal_float),
        FUSESTEP_SETTING(StepSettings, loss_scaling.dynamic, limits::flag),
        FUSESTEP_SETTING(StepSettings, loss_scaling.growth,
                         Limits{1, FLT_MAX, "a finite number of at least 1"}),
        FUSESTEP_SETTING(StepSettings, loss_scaling.backoff,
                         Limits{DBL_MIN, 1, "a number in (0, 1]"}),
        FUSESTEP_SETTING(StepSettings, loss_scaling.interval, limits::positive_count),
        FUSESTEP_SETTING(StepSettings, loss_scaling.hysteresis, limits::positive_count),
        FUSESTEP_SETTING(StepSettings, loss_scaling.floor, limits::normal_float),
        FUSESTEP_SETTING(StepSettings, measures, limits::flag),
        FUSESTEP_SETTING(StepSettings, accumulation.calls, limits::positive_count),
        FUSESTEP_SETTING(StepSettings, accumulation.mean, limits::flag),
        FUSESTEP_SETTING(StepSettings, accumulation.in_gradient_type, limits::flag, true),
        FUSESTEP_SETTING(StepSettings, seed, limits::any),
        FUSESTEP_SETTING(StepSettings, clip_eps, limits::non_negative)};
  }
};

template <>
struct Declared<Adam> : Adam {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Adam, lr, limits::non_negative),
                      FUSESTEP_SETTING(Adam, beta1, limits::below_one),
                      FUSESTEP_SETTING(Adam, beta2, limits::below_one),
                      FUSESTEP_SETTING(Adam, eps, limits::non_negative),
                      FUSESTEP_SETTING(Adam, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Adam, decoupled_decay, limits::flag),
                      FUSESTEP_SETTING(Adam, bias_correction, limits::flag),
                      FUSESTEP_SETTING(Adam, amsgrad, limits::flag, true)};
  }
};

template <>
struct Declared<Broyden> : Broyden {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Broyden, tolerance, limits::up_to_one),
                      FUSESTEP_SETTING(Broyden, max_evaluations, limits::count)};
  }
};

template <>
struct Declared<Lamb> : Lamb {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Lamb, lr, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, beta1, limits::below_one),
                      FUSESTEP_SETTING(Lamb, beta2, limits::below_one),
                      FUSESTEP_SETTING(Lamb, eps, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Lamb, bias_correction, limits::flag),
                      FUSESTEP_SETTING(Lamb, norm_of_master, limits::flag)};
  }
};

template <>
struct Declared<Lbfgs> : Lbfgs {
  static constexpr auto settings() {
    return std::array{
        FUSESTEP_SETTING(Lbfgs, history_size, Limits{1, 500, "a count from 1 to 500"}, true),
        FUSESTEP_SETTING(Lbfgs, narrow_history, limits::flag, true),
        FUSESTEP_SETTING(Lbfgs, tolerance, limits::up_to_one),
        FUSESTEP_SETTING(Lbfgs, max_evaluations, limits::count)};
  }
};

template <>
struct Declared<Lion> : Lion {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Lion, lr, limits::non_negative),
                      FUSESTEP_SETTING(Lion, beta1, limits::below_one),
                      FUSESTEP_SETTING(Lion, beta2, limits::below_one),
                      FUSESTEP_SETTING(Lion, weight_decay, limits::non_negative)};
  }
};

template <>
struct Declared<Muon> : Muon {
  static constexpr auto settings() {
    return std::array{
        FUSESTEP_SETTING(Muon, lr, limits::non_negative),
        FUSESTEP_SETTING(Muon, weight_decay, limits::non_negative),
        FUSESTEP_SETTING(Muon, momentum, limits::below_one),
        FUSESTEP_SETTING(Muon, nesterov, limits::flag),
        FUSESTEP_SETTING(Muon, ns_a, limits::finite),
        FUSESTEP_SETTING(Muon, ns_b, limits::finite),
        FUSESTEP_SETTING(Muon, ns_c, limits::finite),
        FUSESTEP_SETTING(Muon, eps, limits::normal_float),
        FUSESTEP_SETTING(Muon, ns_steps, Limits{0, 99, "a count below 100"}),
        FUSESTEP_SETTING(Muon, adjust_lr,
                         Limits{0, 3, "original, match_rms_adamw, spectral_unclamped or none"}),
        FUSESTEP_SETTING(Muon, ns_schedule, limits::finite),
        FUSESTEP_SETTING(Muon, products, Limits{0, 2, "automatic, full or bfloat16"})};
  }
};

template <>
struct Declared<ScheduleFree> : ScheduleFree {
  static constexpr auto settings() {
    return std::array{
        FUSESTEP_SETTING(ScheduleFree, lr, limits::non_negative),
        FUSESTEP_SETTING(ScheduleFree, beta1, Limits{FLT_MIN, 1 - 0x1p-53, "a number in (0, 1)"}),
        FUSESTEP_SETTING(ScheduleFree, beta2, limits::below_one),
        FUSESTEP_SETTING(ScheduleFree, eps, limits::non_negative),
        FUSESTEP_SETTING(ScheduleFree, weight_decay, limits::non_negative),
        FUSESTEP_SETTING(ScheduleFree, warmup_steps, limits::count),
        FUSESTEP_SETTING(ScheduleFree, r, Limits{0, 8, "a number in [0, 8]"}),
        FUSESTEP_SETTING(ScheduleFree, weight_lr_power, Limits{0, 4, "a number in [0, 4]"})};
  }
};

template <>
struct Declared<Sgd> : Sgd {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Sgd, lr, limits::non_negative),
                      FUSESTEP_SETTING(Sgd, momentum, limits::up_to_one),
                      FUSESTEP_SETTING(Sgd, dampening, limits::up_to_one),
                      FUSESTEP_SETTING(Sgd, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Sgd, nesterov, limits::flag)};
  }
};

template <>
struct Declared<Soap> : Soap {
  static constexpr auto settings() {
    return std::array{FUSESTEP_SETTING(Soap, lr, limits::non_negative),
                      FUSESTEP_SETTING(Soap, beta1, limits::below_one),
                      FUSESTEP_SETTING(Soap, beta2, limits::below_one),
                      FUSESTEP_SETTING(Soap, eps, limits::non_negative),
                      FUSESTEP_SETTING(Soap, weight_decay, limits::non_negative),
                      FUSESTEP_SETTING(Soap, shampoo_beta, limits::below_one),
                      FUSESTEP_SETTING(Soap, precondition_frequency, limits::positive_count),
                      FUSESTEP_SETTING(Soap, max_block_size, Limits{1, 16384, "1 to 16384"}, true),
                      FUSESTEP_SETTING(Soap, kl, limits::flag, true),
                      FUSESTEP_SETTING(Soap, bias_correction, limits::flag)};
  }
};

// end generated

}  // namespace fusestep::detail
