// SPDX-License-Identifier: Apache-2.0
#pragma once

// The dataclasses of _settings.py as the library's structs. Values are checked by the library.

#include "bindings/python/arrays.hpp"
#include "settings/lists.hpp"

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
// begin generated in_cpp.enumerators: Decay Master Moments Matrices
constexpr auto names_of(Decay) { return std::array{"constant", "linear", "cosine", "polynomial"}; }
constexpr auto names_of(Master) {
  return std::array{"float32", "remainder", "stochastic_rounding", "none"};
}
constexpr auto names_of(Moments) { return std::array{"full", "int8", "bfloat16"}; }
constexpr auto names_of(Matrices) {
  return std::array{"automatic", "stack", "filter", "stack_last"};
}
// end generated
// begin generated in_cpp.enumerators: Outcome Reduction StopReason Transport
constexpr auto names_of(Reduction) { return std::array{"mean", "sum", "already_reduced"}; }
constexpr auto names_of(Transport) { return std::array{"automatic", "nccl", "tree"}; }
constexpr auto names_of(Outcome) {
  return std::array{"none", "applied", "accumulating", "skipped", "measured"};
}
constexpr auto names_of(StopReason) {
  return std::array{"none", "converged", "evaluation_limit", "stalled", "non_finite"};
}
// end generated
// begin generated in_cpp.enumerators
constexpr auto names_of(RateAdjustment) {
  return std::array{"original", "match_rms_adamw", "spectral_unclamped", "none"};
}
constexpr auto names_of(Products) { return std::array{"automatic", "full", "bfloat16"}; }
// end generated
#if FUSESTEP_HAS_HDF5
// begin generated in_cpp.enumerators: Restore
constexpr auto names_of(Restore) { return std::array{"everything", "weights", "state"}; }
// end generated
#endif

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

/// Sets `field` from the value that Python has for it.
template <class T>
void read(nb::handle value, const char* name, T& field) {
  field = value_from<T>(value, name);
}

template <std::size_t rows, std::size_t columns>
void read(nb::handle value, const char* name, double (&table)[rows][columns]) {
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
#define FUSESTEP_READ(field) read(object.attr(#field), #field, settings.field);
#define FUSESTEP_WRITE(field) object[#field] = object_from(settings.field);

#define FUSESTEP_FIELDS_OF_Piece(F) F(global_shape) F(offset) F(offsets)

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
/// Defines `read` for a struct that is a field of another. None leaves the default.
#define FUSESTEP_READ_STRUCT(Struct)                                                         \
  inline void read(nb::handle object, const char* name, Struct& settings) {                  \
    if (object.is_none()) return;                                                            \
    const char* const expected = "a fusestep." #Struct " or None";                           \
    FUSESTEP_FIELDS_OF_##Struct(FUSESTEP_REQUIRE) FUSESTEP_FIELDS_OF_##Struct(FUSESTEP_READ) \
  }                                                                                          \
  inline void read(nb::handle object, const char* name, std::optional<Struct>& settings) {   \
    if (!object.is_none()) read(object, name, settings.emplace());                           \
  }
#define FUSESTEP_REQUIRE(field) \
  if (!nb::hasattr(object, #field)) refuse_value(name, object, expected);
FUSESTEP_READ_STRUCT(Schedule)
FUSESTEP_READ_STRUCT(Average)
FUSESTEP_READ_STRUCT(Piece)
FUSESTEP_READ_STRUCT(LossScaling)
FUSESTEP_READ_STRUCT(Accumulation)

inline Rule rule_from(nb::handle object) {
  const nb::object name = nb::getattr(object, "rule_name", nb::none());
#define FUSESTEP_READ_RULE(Settings)                                                 \
  if (name.equal(nb::str(Settings::rule_name.data(), Settings::rule_name.size()))) { \
    Settings settings;                                                               \
    FUSESTEP_FIELDS_OF_##Settings(FUSESTEP_READ);                                    \
    return settings;                                                                 \
  }
  FUSESTEP_RULES(FUSESTEP_READ_RULE)
  refuse_value("the rule", object, "one that this build has, such as fusestep.Adam()");
}

inline nb::dict fields_of(const Rule& rule) {
  nb::dict object;
#define FUSESTEP_WRITE_RULE(Settings)              \
  if (rule.name() == Settings::rule_name) {        \
    const auto settings = rule.as<Settings>();     \
    FUSESTEP_FIELDS_OF_##Settings(FUSESTEP_WRITE); \
  }
  FUSESTEP_RULES(FUSESTEP_WRITE_RULE)
  return object;
}
// NOLINTEND(bugprone-macro-parentheses)

inline nb::dict fields_of(const Report& settings) {
  nb::dict object;
  FUSESTEP_FIELDS_OF_Report(FUSESTEP_WRITE);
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

inline void add_tensor(Group& group, nb::handle object) {
  const auto tensor = value_from<std::string>(object.attr("name"), "a tensor's name");
  const auto read = [&]<class T>(nb::handle value, const char* name, T& field) {
    if constexpr (std::is_same_v<T, AnyView>) {
      if (!value.is_none()) field = view_from(value, {"the " + std::string(name), tensor});
    } else {
      detail::read(value, name, field);
    }
  };
  TensorOptions settings;
  FUSESTEP_FIELDS_OF_TensorOptions(FUSESTEP_READ);
  group.add(tensor, view_from(object.attr("weight"), {"the weight", tensor}),
            view_from(object.attr("gradient"), {"the gradient", tensor}), std::move(settings));
  read(nb::getattr(object, "callers_arrays", nb::none()), "callers_arrays",
       group.impl_description().tensors.back().callers_arrays);
}

inline Group group_from(nb::handle object) {
  GroupOptions settings;
  FUSESTEP_FIELDS_OF_GroupOptions(FUSESTEP_READ);
  Group group(value_from<std::string>(object.attr("name"), "a group's name"),
              rule_from(object.attr("rule")), settings);
  for (const nb::handle tensor : object.attr("_tensors")) add_tensor(group, tensor);
  return group;
}

/// Takes the keywords of `Optimizer` that were given.
inline Options options_from(const nb::dict& keywords) {
  Options settings;
#define FUSESTEP_READ_KEYWORD(field) \
  if (keywords.contains(#field)) read(keywords[#field], #field, settings.field);
  FUSESTEP_FIELDS_OF_Options(FUSESTEP_READ_KEYWORD);
  return settings;
}

}  // namespace fusestep::detail
