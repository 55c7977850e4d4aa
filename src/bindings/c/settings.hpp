// SPDX-License-Identifier: Apache-2.0
#pragma once

// The structs of fusestep.h as the library's, and back. Values are checked by the library.

#include "bindings/c/twins.hpp"

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>

namespace fusestep::detail {

template <class Enum>
Enum enumerator_from(int value, const char* name) {
  if (static_cast<int>(static_cast<Enum>(value)) != value) {
    throw Error(std::string(name) + " is " + std::to_string(value) +
                ", expected one of its constants in fusestep.h");
  }
  return static_cast<Enum>(value);
}

struct FromC {
  template <class Field>
  void operator()(const char* name, const auto& from, Field& to) const {
    if constexpr (std::is_array_v<Field>) {
      std::memcpy(&to, &from, sizeof(to));
    } else if constexpr (std::is_enum_v<Field>) {
      to = enumerator_from<Field>(from, name);
    } else {
      to = static_cast<Field>(from);
    }
  }
  void operator()(const char* /*name*/, double from, std::optional<double>& to) const {
    if (from != 0) to = from;
  }
  void operator()(const char* name, std::int64_t from, std::optional<bool>& to) const {
    if (from < -1 || from > 1) {
      throw Error(std::string(name) + " is " + std::to_string(from) + ", expected -1, 0 or 1");
    }
    if (from >= 0) to = from == 1;
  }

  static bool has(bool flag, auto& optional) {
    if (flag) optional.emplace();
    return flag;
  }
};

struct ToC {
  template <class Field, class Twin>
  void operator()(const char* /*name*/, Field& to, const Twin& from) const {
    if constexpr (std::is_array_v<Field>) {
      std::memcpy(&to, &from, sizeof(to));
    } else if constexpr (requires { from.size(); }) {
      to = std::ssize(from);
    } else {
      to = static_cast<Field>(from);
    }
  }

  static bool has(bool& flag, const auto& optional) { return flag = optional.has_value(); }
};

inline std::int64_t kind_in(const void* settings) {
  return *static_cast<const std::int64_t*>(settings);
}

[[noreturn]] inline void refuse_kind(const void* settings, const char* expected) {
  throw Error("a struct has kind " + std::to_string(kind_in(settings)) + ", expected " + expected +
              "; get it from its fusestep_default_ function, with this library's header");
}

template <class CStruct>
bool is_a(const void* settings) {
  return kind_in(settings) == defaults_of<CStruct>().impl_kind;
}

/// Returns the caller's struct, or the defaults for null.
template <class CStruct>
CStruct checked(const CStruct* given) {
  if (given == nullptr) return defaults_of<CStruct>();
  if (!is_a<CStruct>(given)) refuse_kind(given, "another");
  return *given;
}

template <class Settings, class CStruct>
Settings from_c(const CStruct* given) {
  CStruct c = checked(given);
  Settings settings{};
  pair_fields(c, settings, FromC{});
  return settings;
}

template <class Settings, class CStruct>
void to_c(Settings settings, CStruct* target) {
  checked(target);
  *target = defaults_of<CStruct>();
  pair_fields(*target, settings, ToC{});
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
inline Rule rule_from_c(const void* rule) {
#define FUSESTEP_READ_C_RULE(Settings, CStruct) \
  if (is_a<CStruct>(rule)) return from_c<Settings>(static_cast<const CStruct*>(rule));
  FUSESTEP_C_RULES(FUSESTEP_READ_C_RULE)
  refuse_kind(rule, "a rule");
}

inline void rule_to_c(const Rule& rule, void* target) {
#define FUSESTEP_WRITE_C_RULE(Settings, CStruct) \
  if (is_a<CStruct>(target)) return to_c(rule.as<Settings>(), static_cast<CStruct*>(target));
  FUSESTEP_C_RULES(FUSESTEP_WRITE_C_RULE)
  refuse_kind(target, "a rule");
}
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace fusestep::detail
