// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>
#include <utility>

/// @file
/// What a rule of your own uses to declare its settings, its state and its passes. Include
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
inline constexpr Limits any{-std::numeric_limits<double>::infinity(),
                            std::numeric_limits<double>::infinity(), "a number"};
inline constexpr Limits finite{-DBL_MAX, DBL_MAX, "a finite number"};
inline constexpr Limits non_negative{0, FLT_MAX, "a finite number of at least 0"};
inline constexpr Limits positive{DBL_MIN, FLT_MAX, "a finite number above 0"};
inline constexpr Limits normal_float{FLT_MIN, FLT_MAX, "a number above 0 in the range of float"};
inline constexpr Limits below_one{0, 1 - 0x1p-53, "a number in [0, 1)"};
inline constexpr Limits up_to_one{0, 1, "a number in [0, 1]"};
inline constexpr Limits count{0, 0x1p62, "a count of at least 0 and at most 2^62"};
inline constexpr Limits positive_count{1, 0x1p62, "a count of at least 1 and at most 2^62"};
inline constexpr Limits flag{0, 1, "0 or 1"};
}  // namespace limits

/// A last argument for FUSESTEP_SETTING: the setting cannot change in a live optimizer.
inline constexpr bool fixed = true;

/// What an array has an element for, or a pass runs over. A tensor's rows are along its first axis,
/// and all its other axes together are its columns.
enum class Extent : std::uint8_t {
  weight,   ///< each weight
  rows,     ///< each row
  columns,  ///< each column
  number,   ///< the tensor as a whole
  // Only for built-in rules that cut matrices into blocks:
  impl_blocks,         ///< each block
  impl_row_squares,    ///< each pair of a block's rows
  impl_column_squares  ///< each pair of a block's columns
};

/// The most arrays that a rule may keep for a tensor.
inline constexpr int max_state_arrays = 8;

/// An array that a rule keeps for each tensor.
struct StateArray {
  std::string_view name{};  ///< its name in checkpoints and for `read_rule_state`
  /// Set it to false for squares. In 8 bits the array then has no sign, and twice the range.
  bool can_be_negative = true;
  /// If true, the array equals the weight until the first update, and is always stored in full
  /// precision. Otherwise it starts as zeros.
  bool starts_as_weight = false;
  /// List the arrays of the weight's extent first. A number is always a double.
  Extent extent = Extent::weight;
};

/// The shape of a whole tensor, however it is divided among ranks.
struct TensorShape {
  int axes = 0;
  std::int64_t rows = 1;
  std::int64_t columns = 1;  ///< a complex number counts as two
  bool is_complex = false;
  int long_axes = 0;  ///< those of more than one element
};

/// The forms of a rule whose state depends on its settings or on the tensor's shape.
template <class... Each>
struct Forms {};

/// The passes of one update, in their order.
template <class... Each>
struct Passes {};

/// What a pass does with an array.
enum class Access : std::uint8_t { none, read, write };

/// What is added up.
enum class Sum : std::uint8_t { none, of_terms, of_squares };

/// Declares one pass. The bits of its sums do not depend on threads or ranks.
struct Pass {
  Extent over = Extent::weight;
  bool reads_gradient = true;
  Access weight = Access::read;  ///< the last pass writes the weights, and no other does
  Access state = Access::read;
  Sum sums[2]{};            ///< of the two `terms`, over the tensor; `finish` gets them
  bool sums_lines = false;  ///< adds up Cell::line_term over each row and over each column
};

/// One weight, as a pass over the weights sees it.
template <class Real>
struct Cell {
  Real gradient;  ///< unscaled and clipped
  Real weight;    ///< in full precision
  /// The weight's own element of each array, or that of its row or column, which is read-only.
  Real state[max_state_arrays];
  Real terms[2];   ///< for Pass::sums
  Real line_term;  ///< for Pass::sums_lines
};

/// One row or column, as a pass over those sees it.
struct Line {
  double sum;                      ///< of its cells' `line_term`
  double length;                   ///< the number of its cells
  double state[max_state_arrays];  ///< its element of each array of this extent
  double terms[2];                 ///< for Pass::sums
};

/// A tensor, as the `finish` of a pass sees it.
struct Whole {
  double sums[2];  ///< those of this pass
  double rows, columns;
  double state[max_state_arrays];  ///< the arrays that are one number
};

namespace detail {

/// Describes one member of a struct of settings, so that it can be checked, compared between ranks
/// and saved.
struct Field {
  enum class Kind : std::uint8_t { real, integer, byte };

  std::string_view name;
  std::size_t offset;
  Kind kind;
  std::size_t rows, columns;  ///< of a table of doubles; both are 0 for a single number
  Limits limits;
  bool fixed = false;  ///< decides how state is held, so cannot change in a live optimizer
};

template <class Member>
constexpr Field::Kind field_kind() {
  using T = std::conditional_t<std::rank_v<Member> == 2, std::remove_all_extents_t<Member>, Member>;
  static_assert(std::is_same_v<T, double> || (std::is_integral_v<T> && sizeof(T) == 8) ||
                    std::is_same_v<T, bool> || (std::is_enum_v<T> && sizeof(T) == 1),
                "FuseStep: a setting must be a double, a std::int64_t, a bool or a one-byte enum");
  if (sizeof(T) == 1) return Field::Kind::byte;
  return std::is_same_v<T, double> ? Field::Kind::real : Field::Kind::integer;
}

template <class T>
constexpr Field field_of(std::string_view name, std::size_t offset, Limits allowed,
                         bool is_fixed = false) {
  return {name,    offset,  field_kind<T>(), std::extent_v<T, 0>, std::extent_v<T, 1>,
          allowed, is_fixed};
}

}  // namespace detail
}  // namespace fusestep

/// Declares one setting and its Limits, in the list that a rule's `settings()` returns. For
/// example: `FUSESTEP_SETTING(MyRule, lr, fusestep::limits::non_negative)`.
#define FUSESTEP_SETTING(Struct, member, ...)                            \
  ::fusestep::detail::field_of<decltype(std::declval<Struct>().member)>( \
      #member, offsetof(Struct, member), __VA_ARGS__)
