// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

/// @file
/// What a rule of your own uses to declare its settings and its state. Include
/// `<fusestep/custom_rule.hpp>` to get it, and see docs/custom-rules.md.

namespace fusestep {

/// The range of values that a setting may take, with both ends included. NaN is always refused.
struct Limits {
  double low;
  double high;
  std::string_view text;  ///< describes the range in an error, after the word "expected"
};

/// Common ranges for settings.
namespace limits {
inline constexpr Limits finite{-DBL_MAX, DBL_MAX, "a finite number"};
inline constexpr Limits non_negative{0, FLT_MAX, "a finite number of at least 0"};
inline constexpr Limits positive{DBL_MIN, FLT_MAX, "a finite number above 0"};
inline constexpr Limits below_one{0, 1 - 0x1p-53, "a number in [0, 1)"};
inline constexpr Limits up_to_one{0, 1, "a number in [0, 1]"};
inline constexpr Limits count{0, 0x1p62, "a count of at least 0 and at most 2^62"};
inline constexpr Limits positive_count{1, 0x1p62, "a count of at least 1 and at most 2^62"};
inline constexpr Limits flag{0, 1, "0 or 1"};
}  // namespace limits

/// An array that a rule keeps for each tensor, with an element for each weight.
struct StateArray {
  std::string_view name{};  ///< its name in checkpoints and for `read_rule_state`
  /// Set it to false for squares. In 8 bits the array then has no sign, and twice the range.
  bool can_be_negative = true;
  /// If true, the array equals the weight until the first update, and is always stored in full
  /// precision. Otherwise it starts as zeros.
  bool starts_as_weight = false;
};

namespace detail {

/// Describes one member of a struct of settings, so that it can be checked, compared between ranks
/// and saved.
struct Field {
  enum class Kind : std::uint8_t { real, integer, byte };

  std::string_view name;
  std::size_t offset;
  Kind kind;
  Limits limits;
  bool fixed = false;  ///< decides how state is held, so cannot change in a live optimizer
};

template <class T>
constexpr Field::Kind field_kind() {
  static_assert(std::is_same_v<T, double> || (std::is_integral_v<T> && sizeof(T) == 8) ||
                    std::is_same_v<T, bool> || (std::is_enum_v<T> && sizeof(T) == 1),
                "FuseStep: a setting must be a double, a std::int64_t, a bool or a one-byte enum");
  if (sizeof(T) == 1) return Field::Kind::byte;
  return std::is_same_v<T, double> ? Field::Kind::real : Field::Kind::integer;
}

}  // namespace detail
}  // namespace fusestep

/// Declares one setting and its Limits, in the list that a rule's `settings()` returns. For
/// example: `FUSESTEP_SETTING(MyRule, lr, fusestep::limits::non_negative)`.
#define FUSESTEP_SETTING(Struct, member, ...)                                                  \
  ::fusestep::detail::Field {                                                                  \
    #member, offsetof(Struct, member),                                                         \
        ::fusestep::detail::field_kind<decltype(std::declval<Struct>().member)>(), __VA_ARGS__ \
  }
