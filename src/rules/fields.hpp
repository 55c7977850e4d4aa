// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

// A struct of settings lists its fields once. Checking them, comparing them between ranks and
// saving them all read that list.

namespace fusestep::detail {

/// The values a field may take. NaN is never one.
struct Limits {
  double low;
  double high;
  std::string_view text;  ///< completes "expected ..."
};

namespace limits {
inline constexpr double huge = std::numeric_limits<double>::max();
inline constexpr double tiny = std::numeric_limits<double>::min();
inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double huge_float = std::numeric_limits<float>::max();
inline constexpr double tiny_float = std::numeric_limits<float>::min();

inline constexpr Limits any{-infinity, infinity, "a number"};
inline constexpr Limits finite{-huge, huge, "a finite number"};
inline constexpr Limits non_negative{0, huge_float, "a finite number of at least 0"};
inline constexpr Limits positive{tiny, huge_float, "a finite number above 0"};
inline constexpr Limits at_least_one{1, huge_float, "a finite number of at least 1"};
inline constexpr Limits below_one{0, 1 - 0x1p-53, "a number in [0, 1)"};
inline constexpr Limits up_to_one{0, 1, "a number in [0, 1]"};
inline constexpr Limits count{0, 0x1p62, "a count of at least 0"};
inline constexpr Limits positive_count{1, 0x1p62, "a count of at least 1"};
inline constexpr Limits flag{0, 1, "0 or 1"};
inline constexpr Limits threshold{tiny, infinity, "a number above 0"};
inline constexpr Limits scale{tiny_float, huge_float, "a number above 0 in the range of float"};
}  // namespace limits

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
  static_assert(sizeof(T) == 1 || sizeof(T) == 8);
  if (sizeof(T) == 1) return Field::Kind::byte;
  return std::is_same_v<T, double> ? Field::Kind::real : Field::Kind::integer;
}

/// FUSESTEP_FIELD(Adam, lr, limits::non_negative); a further `true` makes it fixed.
#define FUSESTEP_FIELD(Struct, member, ...)                                                    \
  ::fusestep::detail::Field {                                                                  \
    #member, offsetof(Struct, member),                                                         \
        ::fusestep::detail::field_kind<decltype(std::declval<Struct>().member)>(), __VA_ARGS__ \
  }

using Fields = std::span<const Field>;
using Number = std::variant<double, std::int64_t>;
using NamedNumbers = std::map<std::string, Number, std::less<>>;

/// The shortest text that reads back as the same number.
std::string to_text(Number number);

/// Throws "`context``name` is ..., expected ..." unless `value` is within `allowed`.
void check_number(std::string_view context, std::string_view name, Number value, Limits allowed);
void check_fields(std::string_view context, Fields fields, const void* settings);
void check_fixed_fields_kept(std::string_view context, Fields fields, const void* before,
                             const void* after);

/// A line "`context``name` is ..." for each field.
std::string describe_fields(std::string_view context, Fields fields, const void* settings);

void export_fields(Fields fields, const void* settings, NamedNumbers& numbers);
/// Checks and sets the fields that `numbers` names, except the fixed ones.
void import_fields(std::string_view context, Fields fields, const NamedNumbers& numbers,
                   void* settings);

}  // namespace fusestep::detail
