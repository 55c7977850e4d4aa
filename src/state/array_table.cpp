// SPDX-License-Identifier: Apache-2.0
#include "state/array_table.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep::detail {
namespace {

DataType moment_type_of(Moments moments, DataType weight_type, const TensorShape& shape) {
  if (weight_type == DataType::float64) return DataType::float64;
  if (moments == Moments::bfloat16) return DataType::bfloat16;
  // Small tensors, such as biases and norms, take little memory and suffer most from 8 bits.
  return moments == Moments::int8 && shape.rows * shape.columns >= 4096 ? DataType::int8
                                                                        : DataType::float32;
}

void add_copies(ArrayTable& table, TensorArray array, const StateArray& state, DataType type,
                std::int64_t copies) {
  for (std::int64_t copy = 0; copy < copies; ++copy) {
    const std::string name = std::string(state.name) + (copies > 1 ? '_' + to_text(copy) : "");
    table.rows.push_back({array, name, state.extent, type, type, state.starts_as_weight,
                          Home::library, copy, copies});
  }
}

}  // namespace

const ArrayRow* ArrayTable::find(TensorArray array) const {
  const auto found = std::ranges::find(rows, array, &ArrayRow::array);
  return found == rows.end() ? nullptr : &*found;
}

const ArrayRow* ArrayTable::find(std::string_view name) const {
  const auto found = std::ranges::find(rows, name, &ArrayRow::name);
  return found == rows.end() ? nullptr : &*found;
}

std::string_view name_beside_state(TensorArray array) {
  return names_beside_state.at(static_cast<std::size_t>(array) - max_state_arrays);
}

ArrayTable make_array_table(const GroupEntry& group, DataType weight_type, const TensorShape& shape,
                            const std::optional<std::vector<std::string>>& of_caller) {
  const DataType arithmetic = arithmetic_type(weight_type);
  ArrayTable table{.form = &group.kind().form_for(group.rule.impl_settings(), shape),
                   .moment_type = moment_type_of(group.options.moments, weight_type, shape),
                   .master = is_16_bit_float(weight_type) ? group.options.master : Master::none,
                   .callers_count = of_caller.has_value()};
  if (table.form->evaluate != nullptr && is_16_bit_float(weight_type) &&
      table.master == Master::none) {
    throw Error(group.context() + "master is none, expected another for 16-bit weights: the rule " +
                std::string(group.rule.name()) +
                " finds its average from the weights' small moves");
  }
  const auto add = [&](TensorArray array, DataType format, DataType plain_type, Home home) {
    table.rows.push_back({array, std::string(name_beside_state(array)), Extent::weight, format,
                          plain_type, home != Home::window, home});
  };
  add(TensorArray::weight, weight_type, weight_type, Home::caller);
  if (master_bytes(table.master) > 0) {
    add(TensorArray::master, table.master == Master::remainder ? DataType::int16 : arithmetic,
        arithmetic, Home::library);
  }
  if (group.options.has_average) add(TensorArray::average, arithmetic, arithmetic, Home::library);
  const std::optional<SearchSettings> search = group.search();
  if (search && search->is_narrow) table.moment_type = DataType::float32;
  for (std::uint8_t k = 0; const StateArray& state : table.form->state) {
    if (search) {
      const DataType type = k >= SearchArrays::steps ? table.moment_type : arithmetic;
      add_copies(table, static_cast<TensorArray>(k), state, type, search->copies_of(k));
      ++k;
      continue;
    }
    const DataType plain_type =
        state.extent == Extent::number || state.extent == Extent::impl_blocks ? DataType::float64
                                                                              : arithmetic;
    const bool is_moment = state.extent == Extent::weight && !state.starts_as_weight;
    table.rows.push_back({static_cast<TensorArray>(k++), std::string(state.name), state.extent,
                          is_moment ? table.moment_type : plain_type, plain_type,
                          state.starts_as_weight});
  }
  for (ArrayRow& row : table.rows) {
    if (of_caller && std::ranges::count(*of_caller, row.name) > 0) row.home = Home::caller;
  }
  add(TensorArray::window, arithmetic, arithmetic, Home::window);
  return table;
}

}  // namespace fusestep::detail
