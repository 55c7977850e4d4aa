// SPDX-License-Identifier: Apache-2.0
#pragma once

// The dataclasses of _settings.py as the library's structs. Values are checked by the library.

#include "bindings/fields.hpp"
#include "bindings/python/arrays.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace fusestep::detail {

// Python spells an enumerator as its name.
constexpr auto names_of(Decay) { return std::array{"constant", "linear", "cosine", "polynomial"}; }
constexpr auto names_of(Master) {
  return std::array{"float32", "remainder", "stochastic_rounding", "none"};
}
constexpr auto names_of(Moments) { return std::array{"full", "int8", "bfloat16"}; }
constexpr auto names_of(RateAdjustment) {
  return std::array{"original", "match_rms_adamw", "spectral_unclamped", "none"};
}
constexpr auto names_of(State) {
  return std::array{"first_moment", "second_moment", "max_second_moment", "master", "average"};
}
constexpr auto names_of(Outcome) {
  return std::array{"none", "applied", "accumulating", "skipped", "measured"};
}
#if FUSESTEP_HAS_HDF5
constexpr auto names_of(Restore) { return std::array{"everything", "weights", "state"}; }
#endif
constexpr auto names_of(Reduction) { return std::array{"mean", "sum", "already_reduced"}; }
constexpr auto names_of(Transport) { return std::array{"automatic", "nccl", "tree"}; }

[[noreturn]] inline void refuse_value(const char* name, nb::handle value,
                                      const std::string& expected) {
  throw Error(std::string(name) + " is " + nb::repr(value).c_str() + ", expected " + expected);
}

template <class T>
T value_from(nb::handle value, const char* name) {
  if constexpr (std::is_enum_v<T>) {
    constexpr auto names = names_of(T{});
    std::string choices;
    for (std::size_t index = 0; index < names.size(); ++index) {
      if (value.equal(nb::str(names[index]))) return static_cast<T>(index);
      choices.append(index == 0 ? "one of '" : ", '").append(names[index]).append("'");
    }
    refuse_value(name, value, choices);
  } else {
    if (T result{}; nb::try_cast(value, result)) return result;
    refuse_value(name, value,
                 std::is_same_v<T, bool>          ? "True or False"
                 : std::is_integral_v<T>          ? "an integer in range"
                 : std::is_same_v<T, double>      ? "a number"
                 : std::is_same_v<T, std::string> ? "a string"
                                                  : "a value of its annotated type");
  }
}

template <class T>
nb::object object_from(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return nb::str(names_of(T{}).at(static_cast<std::size_t>(value)));
  } else {
    return nb::cast(value);
  }
}

/// A table, as a tuple of its rows up to the last that is not all zeros.
template <std::size_t rows, std::size_t columns>
nb::object object_from(const double (&table)[rows][columns]) {
  nb::list all;
  std::size_t used = rows;
  while (used > 0 && std::ranges::count(table[used - 1], 0) == columns) --used;
  for (const auto& row : std::span(table, used)) {
    all.append(nb::tuple(nb::cast(std::vector<double>(row, row + columns))));
  }
  return nb::tuple(all);
}

/// `errors` is Python's name for what becomes of bytes that are not UTF-8.
inline nb::object decoded(std::string_view bytes, const char* errors = "surrogateescape") {
  return nb::steal(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), errors));
}

template <class T>
void read(nb::handle object, const char* name, T& field) {
  field = value_from<T>(object.attr(name), name);
}

template <std::size_t rows, std::size_t columns>
void read(nb::handle object, const char* name, double (&table)[rows][columns]) {
  const nb::object value = object.attr(name);
  std::vector<std::vector<double>> given;
  if (!nb::try_cast(value, given) || given.size() > rows ||
      !std::ranges::all_of(given, [](const auto& row) { return row.size() == columns; })) {
    refuse_value(
        name, value,
        "at most " + std::to_string(rows) + " rows of " + std::to_string(columns) + " numbers");
  }
  for (std::size_t row = 0; row < given.size(); ++row) std::ranges::copy(given[row], table[row]);
}

// These expect the Python object in `object` and the struct in `settings`.
#define FUSESTEP_READ(field) read(object, #field, settings.field);
#define FUSESTEP_WRITE(field) object[#field] = object_from(settings.field);

inline Rule rule_from(nb::handle object) {
  const nb::object name = nb::getattr(object, "rule_name", nb::none());
#define FUSESTEP_READ_RULE(Settings, c_struct, kind, FIELDS)                         \
  if (name.equal(nb::str(Settings::rule_name.data(), Settings::rule_name.size()))) { \
    Settings settings;                                                               \
    FIELDS(FUSESTEP_READ)                                                            \
    return settings;                                                                 \
  }
  FUSESTEP_RULES(FUSESTEP_READ_RULE)
  refuse_value("the rule", object, "one that this build has, such as fusestep.Adam()");
}

inline nb::dict fields_of(const Rule& rule) {
  nb::dict object;
#define FUSESTEP_WRITE_RULE(Settings, c_struct, kind, FIELDS) \
  if (rule.name() == Settings::rule_name) {                   \
    const auto settings = rule.as<Settings>();                \
    FIELDS(FUSESTEP_WRITE)                                    \
  }
  FUSESTEP_RULES(FUSESTEP_WRITE_RULE)
  return object;
}

inline nb::dict fields_of(const Report& settings) {
  nb::dict object;
  FUSESTEP_WRITE(outcome)
  FUSESTEP_WRITE(applied)
  FUSESTEP_WRITE(steps)
  FUSESTEP_WRITE(skips)
  FUSESTEP_WRITE(window_calls)
  FUSESTEP_WRITE(gradient_norm)
  FUSESTEP_WRITE(loss_scale)
  FUSESTEP_WRITE(loss_scale_at_floor)
  FUSESTEP_WRITE(non_finite_tensor)
  nb::dict ratios;
  for (const TrustRatio& entry : settings.trust_ratios) {
    ratios[nb::cast(entry.tensor)] =
        nb::make_tuple(entry.weight_norm, entry.update_norm, entry.ratio);
  }
  object["trust_ratios"] = ratios;
  nb::dict norms;
  for (const TensorNorms& entry : settings.tensor_norms) {
    norms[nb::cast(entry.tensor)] =
        nb::make_tuple(entry.gradient, entry.weight, entry.update, entry.lost_elements);
  }
  object["tensor_norms"] = norms;
  return object;
}

inline Schedule schedule_from(nb::handle object) {
  Schedule settings;
  FUSESTEP_READ(decay)
  FUSESTEP_READ(warmup_steps)
  FUSESTEP_READ(total_steps)
  FUSESTEP_READ(final_factor)
  FUSESTEP_READ(power)
  FUSESTEP_READ(stable_steps)
  return settings;
}

inline Average average_from(nb::handle object) {
  if (!nb::hasattr(object, "warmup")) refuse_value("average", object, "a fusestep.Average or None");
  Average settings;
  FUSESTEP_READ(decay)
  FUSESTEP_READ(warmup)
  return settings;
}

inline Piece piece_from(nb::handle object) {
  Piece settings;
  FUSESTEP_READ(global_shape)
  FUSESTEP_READ(offset)
  FUSESTEP_READ(offsets)
  return settings;
}

inline TensorOptions tensor_options_from(nb::handle object, const std::string& name) {
  TensorOptions settings;
  FUSESTEP_READ(use_weight_decay)
  FUSESTEP_READ(use_trust_ratio)
  if (const nb::object piece = object.attr("piece"); !piece.is_none()) {
    settings.piece = piece_from(piece);
  }
  settings.lower_bound = view_from(object.attr("lower_bound"), {"the lower_bound", name});
  settings.upper_bound = view_from(object.attr("upper_bound"), {"the upper_bound", name});
  settings.step_factor = view_from(object.attr("step_factor"), {"the step_factor", name});
  return settings;
}

inline Group group_from(nb::handle object) {
  GroupOptions settings{.schedule = schedule_from(object.attr("schedule"))};
  FUSESTEP_READ(lower_bound)
  FUSESTEP_READ(upper_bound)
  FUSESTEP_READ(master)
  FUSESTEP_READ(moments)
  FUSESTEP_READ(master_follows_weight)
  if (const nb::object average = object.attr("average"); !average.is_none()) {
    settings.average = average_from(average);
  }
  Group group(value_from<std::string>(object.attr("name"), "a group's name"),
              rule_from(object.attr("rule")), settings);
  for (const nb::handle tensor : object.attr("_tensors")) {
    const auto name = value_from<std::string>(tensor.attr("name"), "a tensor's name");
    group.add(name, view_from(tensor.attr("weight"), {"the weight", name}),
              view_from(tensor.attr("gradient"), {"the gradient", name}),
              tensor_options_from(tensor, name));
    group.impl_description().tensors.back().callers_arrays =
        nb::cast<std::uint8_t>(nb::getattr(tensor, "callers_arrays", nb::int_(0)));
  }
  return group;
}

inline LossScaling loss_scaling_from(nb::handle object) {
  LossScaling settings;
  FUSESTEP_READ(initial)
  FUSESTEP_READ(dynamic)
  FUSESTEP_READ(growth)
  FUSESTEP_READ(backoff)
  FUSESTEP_READ(interval)
  FUSESTEP_READ(hysteresis)
  FUSESTEP_READ(floor)
  return settings;
}

inline Accumulation accumulation_from(nb::handle object) {
  Accumulation settings;
  FUSESTEP_READ(calls)
  FUSESTEP_READ(mean)
  FUSESTEP_READ(in_gradient_type)
  return settings;
}

inline Options options_from(nb::handle object) {
  Options settings{.accumulation = accumulation_from(object.attr("accumulation"))};
  FUSESTEP_READ(clip_norm)
  FUSESTEP_READ(skip_non_finite)
  FUSESTEP_READ(seed)
  FUSESTEP_READ(clip_eps)
  if (const nb::object scaling = object.attr("loss_scaling"); !scaling.is_none()) {
    settings.loss_scaling = loss_scaling_from(scaling);
  }
  return settings;
}

}  // namespace fusestep::detail
