// SPDX-License-Identifier: Apache-2.0
#include "settings/fields.hpp"

#include <fusestep/error.hpp>

#include <array>
#include <charconv>
#include <cstring>

namespace fusestep::detail {
namespace {

/// One number of a struct of settings: a field, or an element of a field that is a table.
struct Slot {
  const Field& field;
  std::size_t index;

  /// An element is called "ns_schedule[07][2]" and so on.
  [[nodiscard]] std::string name() const {
    std::string text(field.name);
    if (field.rows == 0) return text;
    const std::size_t row = index / field.columns;
    return text + (row < 10 ? "[0" : "[") + std::to_string(row) + "][" +
           std::to_string(index % field.columns) + "]";
  }

  template <class T>
  [[nodiscard]] T read_as(const void* settings) const {
    T value{};
    std::memcpy(&value, static_cast<const std::byte*>(settings) + field.offset + index * sizeof(T),
                sizeof(T));
    return value;
  }

  template <class T>
  void write(void* settings, T value) const {
    std::memcpy(static_cast<std::byte*>(settings) + field.offset + index * sizeof(T), &value,
                sizeof(T));
  }

  [[nodiscard]] Number read(const void* settings) const {
    if (field.kind == Field::Kind::real) return read_as<double>(settings);
    if (field.kind == Field::Kind::integer) return read_as<std::int64_t>(settings);
    return std::int64_t{read_as<std::uint8_t>(settings)};
  }
};

template <class Visit>
void for_each_slot(Fields fields, const Visit& visit) {
  for (const Field& field : fields) {
    const std::size_t count = field.rows == 0 ? 1 : field.rows * field.columns;
    for (std::size_t index = 0; index < count; ++index) visit(Slot{field, index});
  }
}

double as_real(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

bool is_within(Number value, Limits allowed) {
  return as_real(value) >= allowed.low && as_real(value) <= allowed.high;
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
  if (is_within(value, allowed)) return;
  throw Error(statement(context, name, value).append(", expected ").append(allowed.text));
}

void check_fields(std::string_view context, Fields fields, const void* settings) {
  for_each_slot(fields, [&](Slot slot) {
    const Number value = slot.read(settings);
    if (!is_within(value, slot.field.limits))
      check_number(context, slot.name(), value, slot.field.limits);
  });
}

void check_fixed_fields_kept(std::string_view context, Fields fields, const void* before,
                             const void* after) {
  for_each_slot(fields, [&](Slot slot) {
    if (!slot.field.fixed || slot.read(before) == slot.read(after)) return;
    throw Error(statement(context, slot.name(), slot.read(after)) + ", expected " +
                to_text(slot.read(before)) + ": it cannot change in a live optimizer");
  });
}

std::string describe_fields(std::string_view context, Fields fields, const void* settings) {
  std::string lines;
  for_each_slot(fields, [&](Slot slot) {
    lines += statement(context, slot.name(), slot.read(settings)) + '\n';
  });
  return lines;
}

NamedNumbers zeros_of_tables(Fields fields) {
  NamedNumbers zeros;
  for_each_slot(fields, [&](Slot slot) {
    if (slot.field.rows > 0) zeros.emplace(slot.name(), 0.0);
  });
  return zeros;
}

void export_fields(Fields fields, const void* settings, NamedNumbers& numbers) {
  for_each_slot(fields, [&](Slot slot) { numbers[slot.name()] = slot.read(settings); });
}

void import_fields(std::string_view context, Fields fields, const NamedNumbers& numbers,
                   void* settings) {
  for_each_slot(fields, [&](Slot slot) {
    const auto found = numbers.find(slot.name());
    if (found == numbers.end() || slot.field.fixed) return;
    const auto& [name, value] = *found;
    check_number(context, name, value, slot.field.limits);
    if (slot.field.kind == Field::Kind::real) {
      slot.write(settings, as_real(value));
    } else if (!std::holds_alternative<std::int64_t>(value)) {
      throw Error(statement(context, name, value) + " as a real number, expected an integer");
    } else if (slot.field.kind == Field::Kind::integer) {
      slot.write(settings, std::get<std::int64_t>(value));
    } else {
      slot.write(settings, static_cast<std::uint8_t>(std::get<std::int64_t>(value)));
    }
  });
}

}  // namespace fusestep::detail
