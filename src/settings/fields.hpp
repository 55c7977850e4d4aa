// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/rule_declaration.hpp>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>

// What is done with the list of a struct's settings: checking, describing, saving and loading.

namespace fusestep::detail {

using Fields = std::span<const Field>;
using Number = std::variant<double, std::int64_t>;
using NamedNumbers = std::map<std::string, Number, std::less<>>;

/// The name in double quotes.
std::string quote(std::string_view name);
/// The shortest text that reads back as the same number.
std::string to_text(Number number);

/// Throws "`context``name` is ..., expected ..." unless `value` is within `allowed`.
void check_number(std::string_view context, std::string_view name, Number value, Limits allowed);
void check_fields(std::string_view context, Fields fields, const void* settings);
void check_fixed_fields_kept(std::string_view context, Fields fields, const void* before,
                             const void* after);

/// A line "`context``name` is ..." for each field.
std::string describe_fields(std::string_view context, Fields fields, const void* settings);

/// The zeros of all tables. A file leaves those out.
NamedNumbers zeros_of_tables(Fields fields);

void export_fields(Fields fields, const void* settings, NamedNumbers& numbers);
/// Checks and sets the fields that `numbers` names, except the fixed ones.
void import_fields(std::string_view context, Fields fields, const NamedNumbers& numbers,
                   void* settings);

}  // namespace fusestep::detail
