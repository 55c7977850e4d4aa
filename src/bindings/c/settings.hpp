// SPDX-License-Identifier: Apache-2.0
#pragma once

// The structs of fusestep.h as the library's, and back. Each has one list that pairs its fields
// with the library's, so the defaults are the library's own.
//
// Add fields to a released struct only past its old size: an older caller's tail padding may hold
// anything.

#include "bindings/fields.hpp"
#include "bindings/runtime.hpp"
#include "kernels/tables.hpp"

#include <fusestep/fusestep.h>

#include <array>
#include <cstring>
#include <string>
#include <type_traits>

namespace fusestep::detail {

// Enumerators pass between C and C++ as numbers. Only the last of each enum is checked here.
static_assert(FUSESTEP_ADJUST_NONE == static_cast<int>(RateAdjustment::none) &&
              FUSESTEP_DECAY_POLYNOMIAL == static_cast<int>(Decay::polynomial) &&
              FUSESTEP_MASTER_NONE == static_cast<int>(Master::none) &&
              FUSESTEP_MOMENTS_BFLOAT16 == static_cast<int>(Moments::bfloat16) &&
              FUSESTEP_OUTCOME_MEASURED == static_cast<int>(Outcome::measured) &&
              FUSESTEP_STATE_AVERAGE == static_cast<int>(State::average));

// These structs add the C fields that C++ expresses with optionals or separate arguments.

struct CallerOptions {
  Options options{};
  double clip_norm = 0;
  bool on_device = false;
  bool scales_loss = false;
  LossScaling scaling{};
  std::int64_t device_id = -1;
  std::intptr_t stream = 0;
};

struct CallerTensorOptions {
  TensorOptions options{};
  std::int64_t piece_global_extent = 0;
  std::int64_t piece_offset = 0;
  std::int64_t piece_axes = 0;
  std::array<std::int64_t, max_rank> piece_global_shape{};
  std::array<std::int64_t, max_rank> piece_offsets{};
  const fusestep_array* lower_bound = nullptr;
  const fusestep_array* upper_bound = nullptr;
  const fusestep_array* step_factor = nullptr;
};

struct CallerStepOptions {
  StepOptions options{};
  const fusestep_array* loss_scale = nullptr;
  const fusestep_array* overflow = nullptr;
  std::intptr_t stream = 0;
};

template <class C>
void pair_numbers(const char* name, C& c, auto& cpp, const auto& pair) {
  if constexpr (std::is_array_v<C>) {
    for (std::size_t i = 0; i < std::size(c); ++i) pair_numbers(name, c[i], cpp[i], pair);
  } else {
    pair(name, c, cpp);
  }
}

#define FUSESTEP_PAIR(field) pair_numbers(#field, c.field, cpp.field, pair);

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define FUSESTEP_PAIR_RULE(Settings, c_struct, kind, FIELDS) \
  void pair_fields(c_struct& c, Settings& cpp, const auto& pair) { FIELDS(FUSESTEP_PAIR) }
FUSESTEP_RULES(FUSESTEP_PAIR_RULE)
// NOLINTEND(bugprone-macro-parentheses)

void pair_fields(fusestep_group_options& c, GroupSettings& cpp, const auto& pair) {
  pair("schedule_decay", c.schedule_decay, cpp.schedule.decay);
  pair("schedule_warmup_steps", c.schedule_warmup_steps, cpp.schedule.warmup_steps);
  pair("schedule_total_steps", c.schedule_total_steps, cpp.schedule.total_steps);
  pair("schedule_final_factor", c.schedule_final_factor, cpp.schedule.final_factor);
  pair("schedule_power", c.schedule_power, cpp.schedule.power);
  FUSESTEP_PAIR(lower_bound)
  FUSESTEP_PAIR(upper_bound)
  FUSESTEP_PAIR(master)
  FUSESTEP_PAIR(moments)
  pair("schedule_stable_steps", c.schedule_stable_steps, cpp.schedule.stable_steps);
  pair("average", c.average, cpp.has_average);
  pair("average_decay", c.average_decay, cpp.average.decay);
  pair("average_warmup", c.average_warmup, cpp.average.warmup);
  FUSESTEP_PAIR(master_follows_weight)
}

void pair_fields(fusestep_tensor_options& c, CallerTensorOptions& cpp, const auto& pair) {
  pair("use_weight_decay", c.use_weight_decay, cpp.options.use_weight_decay);
  pair("use_trust_ratio", c.use_trust_ratio, cpp.options.use_trust_ratio);
  FUSESTEP_PAIR(piece_global_extent)
  FUSESTEP_PAIR(piece_offset)
  FUSESTEP_PAIR(piece_axes)
  FUSESTEP_PAIR(piece_global_shape)
  FUSESTEP_PAIR(piece_offsets)
  FUSESTEP_PAIR(lower_bound)
  FUSESTEP_PAIR(upper_bound)
  FUSESTEP_PAIR(step_factor)
}

void pair_fields(fusestep_options& c, CallerOptions& cpp, const auto& pair) {
  FUSESTEP_PAIR(clip_norm)
  FUSESTEP_PAIR(on_device)
  pair("skip_non_finite", c.skip_non_finite, cpp.options.skip_non_finite);
  pair("loss_scaling", c.loss_scaling, cpp.scales_loss);
  pair("loss_scaling_dynamic", c.loss_scaling_dynamic, cpp.scaling.dynamic);
  pair("loss_scaling_initial", c.loss_scaling_initial, cpp.scaling.initial);
  pair("loss_scaling_growth", c.loss_scaling_growth, cpp.scaling.growth);
  pair("loss_scaling_backoff", c.loss_scaling_backoff, cpp.scaling.backoff);
  pair("loss_scaling_floor", c.loss_scaling_floor, cpp.scaling.floor);
  pair("loss_scaling_interval", c.loss_scaling_interval, cpp.scaling.interval);
  pair("loss_scaling_hysteresis", c.loss_scaling_hysteresis, cpp.scaling.hysteresis);
  Accumulation& window = cpp.options.accumulation;
  pair("accumulation_calls", c.accumulation_calls, window.calls);
  pair("accumulation_mean", c.accumulation_mean, window.mean);
  pair("accumulation_in_gradient_type", c.accumulation_in_gradient_type, window.in_gradient_type);
  pair("seed", c.seed, cpp.options.seed);
  FUSESTEP_PAIR(device_id)
  FUSESTEP_PAIR(stream)
  pair("clip_eps", c.clip_eps, cpp.options.clip_eps);
}

void pair_fields(fusestep_step_options& c, CallerStepOptions& cpp, const auto& pair) {
  pair("gradient_multiplier", c.gradient_multiplier, cpp.options.gradient_multiplier);
  pair("last_in_window", c.last_in_window, cpp.options.last_in_window);
  pair("tensor_norms", c.tensor_norms, cpp.options.tensor_norms);
  FUSESTEP_PAIR(loss_scale)
  FUSESTEP_PAIR(overflow)
  FUSESTEP_PAIR(stream)
  pair("zero_grad", c.zero_grad, cpp.options.zero_grad);
}

void pair_fields(fusestep_trust_ratio& c, TrustRatio& cpp, const auto& pair) {
  FUSESTEP_PAIR(weight_norm)
  FUSESTEP_PAIR(update_norm)
  FUSESTEP_PAIR(ratio)
}

void pair_fields(fusestep_tensor_norms& c, TensorNorms& cpp, const auto& pair) {
  FUSESTEP_PAIR(gradient)
  FUSESTEP_PAIR(weight)
  FUSESTEP_PAIR(update)
  FUSESTEP_PAIR(lost_elements)
}

void pair_fields(fusestep_report& c, Report& cpp, const auto& pair) {
  FUSESTEP_PAIR(outcome)
  FUSESTEP_PAIR(applied)
  FUSESTEP_PAIR(loss_scale_at_floor)
  FUSESTEP_PAIR(steps)
  FUSESTEP_PAIR(skips)
  FUSESTEP_PAIR(window_calls)
  FUSESTEP_PAIR(gradient_norm)
  FUSESTEP_PAIR(loss_scale)
}

#if FUSESTEP_HAS_MPI
static_assert(FUSESTEP_REDUCTION_ALREADY_REDUCED == static_cast<int>(Reduction::already_reduced) &&
              FUSESTEP_TRANSPORT_TREE == static_cast<int>(Transport::tree) &&
              FUSESTEP_FROM_MACHINE == Sharding::from_machine);

struct CallerSharding : Sharding {
  std::int64_t handle = -1;
  std::int64_t mpi_takes_device_memory = -1;
};

void pair_fields(fusestep_sharding& c, CallerSharding& cpp, const auto& pair) {
  pair("comm", c.comm, cpp.handle);
  FUSESTEP_PAIR(reduction)
  FUSESTEP_PAIR(transport)
  FUSESTEP_PAIR(ranks_per_node)
  FUSESTEP_PAIR(clip_before_reduction)
  FUSESTEP_PAIR(broadcast_weights)
  pair("gpu_aware_mpi", c.gpu_aware_mpi, cpp.mpi_takes_device_memory);
  FUSESTEP_PAIR(overlap)
  FUSESTEP_PAIR(reduce_each_call)
}
#endif

#if FUSESTEP_HAS_HDF5
static_assert(FUSESTEP_RESTORE_STATE == static_cast<int>(Restore::state));

struct CallerCheckpointOptions : LoadOptions {
  bool folder = false;
  std::int64_t keep = Folder{}.keep;
  bool background = false;
  std::int64_t writers = 0;
  bool keeps_settings = false;
  bool takes_settings = false;
  bool allow_non_finite = false;
};

void pair_fields(fusestep_checkpoint_options& c, CallerCheckpointOptions& cpp, const auto& pair) {
  FUSESTEP_PAIR(folder)
  FUSESTEP_PAIR(keep)
  FUSESTEP_PAIR(restore)
  pair("keep_settings", c.keep_settings, cpp.keeps_settings);
  FUSESTEP_PAIR(allow_missing)
  FUSESTEP_PAIR(allow_extra)
  FUSESTEP_PAIR(background)
  FUSESTEP_PAIR(writers)
  pair("take_settings", c.take_settings, cpp.takes_settings);
  FUSESTEP_PAIR(allow_non_finite)
}

void pair_fields(fusestep_load_result& c, LoadResult& cpp, const auto& pair) {
  FUSESTEP_PAIR(loaded)
  pair("missing", c.missing, cpp.missing.size());
  pair("extra", c.extra, cpp.extra.size());
  pair("encoded_again", c.encoded_again, cpp.encoded_again.size());
  pair("passed_over", c.passed_over, cpp.passed_over.size());
  pair("replaced_settings", c.replaced_settings, cpp.replaced_settings.size());
  pair("from_first_rank", c.from_first_rank, cpp.from_first_rank.size());
}
#endif

template <class Enum>
Enum enumerator_from(int value, const char* name) {
  if (static_cast<int>(static_cast<Enum>(value)) != value) {
    throw Error(std::string(name) + " is " + std::to_string(value) +
                ", expected one of its constants in fusestep.h");
  }
  return static_cast<Enum>(value);  // the library checks the rest of the range
}

/// One of the caller's structs, which may be older and so shorter than ours.
template <class CStruct, class Settings, int kind>
class CallerStruct {
 public:
  /// Null gives the defaults.
  static Settings read(const void* given) {
    Settings settings{};
    if (given == nullptr) return settings;
    CStruct c{};
    pair_fields(c, settings, to_c);
    std::memcpy(&c, given, checked_size(given));
    pair_fields(c, settings, []<class Field>(const char* name, auto from, Field& to) {
      if constexpr (std::is_enum_v<Field>) {
        to = enumerator_from<Field>(from, name);
      } else {
        to = static_cast<Field>(from);
      }
    });
    return settings;
  }

  static void write(Settings settings, void* target) {
    const std::size_t size = checked_size(target);
    CStruct c{};
    std::memcpy(&c, target, size);
    pair_fields(c, settings, to_c);
    std::memcpy(target, &c, size);
  }

  static void write_defaults(void* target) { write({}, target); }

 private:
  static constexpr auto to_c = []<class Field>(const char*, Field& to, auto from) {
    to = static_cast<Field>(from);
  };

  static std::size_t checked_size(const void* given) {
    const auto& header = *static_cast<const fusestep_header*>(given);
    if (header.kind != kind || header.size <= sizeof(header) || header.size > sizeof(CStruct)) {
      throw Error("a struct has kind " + std::to_string(header.kind) + " and size " +
                  std::to_string(header.size) + ", expected kind " + std::to_string(kind) +
                  " and size " + std::to_string(sizeof(CStruct)) +
                  "; get it from its fusestep_default_ function, with this library's header");
    }
    return header.size;
  }
};

using COptions = CallerStruct<fusestep_options, CallerOptions, FUSESTEP_OPTIONS>;
using CGroupOptions = CallerStruct<fusestep_group_options, GroupSettings, FUSESTEP_GROUP_OPTIONS>;
using CTensorOptions =
    CallerStruct<fusestep_tensor_options, CallerTensorOptions, FUSESTEP_TENSOR_OPTIONS>;
using CStepOptions = CallerStruct<fusestep_step_options, CallerStepOptions, FUSESTEP_STEP_OPTIONS>;
using CTrustRatio = CallerStruct<fusestep_trust_ratio, TrustRatio, FUSESTEP_TRUST_RATIO>;
using CTensorNorms = CallerStruct<fusestep_tensor_norms, TensorNorms, FUSESTEP_TENSOR_NORMS>;
using CReport = CallerStruct<fusestep_report, Report, FUSESTEP_REPORT>;
#if FUSESTEP_HAS_MPI
using CSharding = CallerStruct<fusestep_sharding, CallerSharding, FUSESTEP_SHARDING>;
#endif
#if FUSESTEP_HAS_HDF5
using CCheckpointOptions =
    CallerStruct<fusestep_checkpoint_options, CallerCheckpointOptions, FUSESTEP_CHECKPOINT_OPTIONS>;
using CLoadResult = CallerStruct<fusestep_load_result, LoadResult, FUSESTEP_LOAD_RESULT>;
#endif

inline std::int64_t kind_in(const void* settings) {
  return static_cast<const fusestep_header*>(settings)->kind;
}

[[noreturn]] inline void refuse_kind(std::int64_t kind, const std::string& expected) {
  throw Error("a struct has kind " + std::to_string(kind) + ", expected " + expected +
              " that this build has, from its fusestep_default_ function");
}

inline Rule rule_from_c(const void* rule) {
  switch (kind_in(rule)) {
#define FUSESTEP_READ_C_RULE(Settings, c_struct, kind, FIELDS) \
  case kind: return CallerStruct<c_struct, Settings, kind>::read(rule);
    FUSESTEP_RULES(FUSESTEP_READ_C_RULE)
    default: refuse_kind(kind_in(rule), "a rule");
  }
}

inline void rule_to_c(const Rule& rule, void* target) {
  switch (kind_in(target)) {
#define FUSESTEP_WRITE_C_RULE(Settings, c_struct, kind, FIELDS) \
  case kind: return CallerStruct<c_struct, Settings, kind>::write(rule.as<Settings>(), target);
    FUSESTEP_RULES(FUSESTEP_WRITE_C_RULE)
    default: refuse_kind(kind_in(target), "a rule");
  }
}

inline void fill_defaults(void* settings) {
  switch (kind_in(settings)) {
#define FUSESTEP_FILL_C_RULE(Settings, c_struct, kind, FIELDS) \
  case kind: return CallerStruct<c_struct, Settings, kind>::write_defaults(settings);
    FUSESTEP_RULES(FUSESTEP_FILL_C_RULE)
    case FUSESTEP_OPTIONS: return COptions::write_defaults(settings);
    case FUSESTEP_GROUP_OPTIONS: return CGroupOptions::write_defaults(settings);
    case FUSESTEP_TENSOR_OPTIONS: return CTensorOptions::write_defaults(settings);
    case FUSESTEP_STEP_OPTIONS: return CStepOptions::write_defaults(settings);
    case FUSESTEP_TENSOR_NORMS: return CTensorNorms::write_defaults(settings);
    case FUSESTEP_TRUST_RATIO: return CTrustRatio::write_defaults(settings);
    case FUSESTEP_REPORT: return CReport::write_defaults(settings);
#if FUSESTEP_HAS_MPI
    case FUSESTEP_SHARDING: return CSharding::write_defaults(settings);
#endif
#if FUSESTEP_HAS_HDF5
    case FUSESTEP_CHECKPOINT_OPTIONS: return CCheckpointOptions::write_defaults(settings);
    case FUSESTEP_LOAD_RESULT: return CLoadResult::write_defaults(settings);
#endif
    default: refuse_kind(kind_in(settings), "settings");
  }
}

}  // namespace fusestep::detail
