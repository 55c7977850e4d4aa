// SPDX-License-Identifier: Apache-2.0
#include "rules/fields.hpp"

#include <fusestep/error.hpp>

#include <array>
#include <charconv>
#include <cstring>

namespace fusestep::detail {
namespace {

template <class T>
T read_as(const Field& field, const void* settings) {
  T value{};
  std::memcpy(&value, static_cast<const std::byte*>(settings) + field.offset, sizeof(T));
  return value;
}

template <class T>
void write_as(const Field& field, void* settings, T value) {
  std::memcpy(static_cast<std::byte*>(settings) + field.offset, &value, sizeof(T));
}

Number read(const Field& field, const void* settings) {
  if (field.kind == Field::Kind::real) return read_as<double>(field, settings);
  if (field.kind == Field::Kind::integer) return read_as<std::int64_t>(field, settings);
  return std::int64_t{read_as<std::uint8_t>(field, settings)};
}

double as_real(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

std::string statement(std::string_view context, std::string_view name, Number value) {
  return std::string(context).append(name) + " is " + to_text(value);
}

}  // namespace

std::string quote(std::string_view name) { return std::string(1, '"').append(name) + '"'; }

std::string to_text(Number number) {
  std::array<char, 32> text{};
  char* end = std::visit(
      [&](auto value) { return std::to_chars(text.data(), text.data() + text.size(), value).ptr; },
      number);
  return {text.data(), end};
}

void check_number(std::string_view context, std::string_view name, Number value, Limits allowed) {
  if (as_real(value) >= allowed.low && as_real(value) <= allowed.high) return;
  throw Error(statement(context, name, value).append(", expected ").append(allowed.text));
}

void check_fields(std::string_view context, Fields fields, const void* settings) {
  for (const Field& field : fields) {
    check_number(context, field.name, read(field, settings), field.limits);
  }
}

void check_fixed_fields_kept(std::string_view context, Fields fields, const void* before,
                             const void* after) {
  for (const Field& field : fields) {
    if (field.fixed && read(field, before) != read(field, after)) {
      throw Error(statement(context, field.name, read(field, after)) + ", expected " +
                  to_text(read(field, before)) + ": it cannot change in a live optimizer");
    }
  }
}

std::string describe_fields(std::string_view context, Fields fields, const void* settings) {
  std::string lines;
  for (const Field& field : fields) {
    lines += statement(context, field.name, read(field, settings)) + '\n';
  }
  return lines;
}

void export_fields(Fields fields, const void* settings, NamedNumbers& numbers) {
  for (const Field& field : fields) numbers[std::string(field.name)] = read(field, settings);
}

void import_fields(std::string_view context, Fields fields, const NamedNumbers& numbers,
                   void* settings) {
  for (const Field& field : fields) {
    const auto found = numbers.find(field.name);
    if (found == numbers.end() || field.fixed) continue;
    const Number value = found->second;
    check_number(context, field.name, value, field.limits);
    if (field.kind == Field::Kind::real) {
      write_as(field, settings, as_real(value));
    } else if (!std::holds_alternative<std::int64_t>(value)) {
      throw Error(statement(context, field.name, value) + " as a real number, expected an integer");
    } else if (field.kind == Field::Kind::integer) {
      write_as(field, settings, std::get<std::int64_t>(value));
    } else {
      write_as(field, settings, static_cast<std::uint8_t>(std::get<std::int64_t>(value)));
    }
  }
}

}  // namespace fusestep::detail
