// SPDX-License-Identifier: Apache-2.0
#include "state/tensor_list.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <numeric>

namespace fusestep::detail {
namespace {

void check_name(const std::string& kind, const std::string& name) {
  if (name.empty()) throw Error(kind + " \"\": the name has 0 bytes, expected at least 1");
  check_name_length(kind, name);
}

void check_count(const std::string& kind, std::size_t count, std::size_t most) {
  if (count > most) {
    throw Error("the optimizer would have " + std::to_string(count) + " " + kind +
                ", expected at most " + std::to_string(most));
  }
}

template <class Entry>
std::vector<std::uint32_t> index_by_name(const std::vector<Entry>& entries,
                                         const std::string& kind) {
  const auto name_of = [&](std::uint32_t index) -> const std::string& {
    return entries[index].name;
  };
  std::vector<std::uint32_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0U);
  std::sort(order.begin(), order.end(), [&](auto a, auto b) { return name_of(a) < name_of(b); });
  const auto twin = std::adjacent_find(order.begin(), order.end(),
                                       [&](auto a, auto b) { return name_of(a) == name_of(b); });
  if (twin != order.end()) {
    throw Error(kind + " " + quote(name_of(*twin)) +
                ": the name is repeated, expected a unique one");
  }
  return order;
}

template <class Entry>
std::size_t find_by_name(const std::vector<Entry>& entries, const std::vector<std::uint32_t>& order,
                         const char* kind, std::string_view name) {
  const auto found = std::partition_point(order.begin(), order.end(),
                                          [&](auto index) { return entries[index].name < name; });
  if (found == order.end() || entries[*found].name != name) {
    throw Error(std::string("the optimizer has no ") + kind + " " + quote(name));
  }
  return *found;
}

void check_piece(const TensorEntry& tensor) {
  const std::vector<std::int64_t>& local = tensor.layout.extents;
  const auto& [global, offset] = *tensor.piece;
  if (local.empty() || global.size() != local.size() ||
      !std::equal(local.begin() + 1, local.end(), global.begin() + 1)) {
    throw Error(tensor.context() + "the piece has shape " + to_text(local) +
                ", expected rows of the global shape " + to_text(global));
  }
  if (offset < 0 || global[0] < local[0] || offset > global[0] - local[0]) {
    throw Error(tensor.context() + "the piece has " + to_text(local[0]) + " rows at offset " +
                to_text(offset) + ", expected it within the global shape " + to_text(global));
  }
}

void check_master(const TensorEntry& tensor, Master master) {
  if (tensor.weight_type == DataType::float16 &&
      (master == Master::remainder || master == Master::stochastic_rounding)) {
    throw Error(tensor.context() + "the weight has type fp16, expected bf16 for Master::" +
                (master == Master::remainder ? "remainder" : "stochastic_rounding"));
  }
}

void check_matrix(const TensorEntry& tensor, std::string_view rule) {
  const std::string for_rule = " for the rule " + std::string(rule);
  const std::vector<std::int64_t>& extents = tensor.layout.extents;
  if (extents.size() < 2) {
    throw Error(tensor.context() + "it has shape " + to_text(extents) +
                ", expected a matrix or a tensor of higher rank" + for_rule +
                "; put vectors in a group with another rule");
  }
  if (tensor.piece) {
    throw Error(tensor.context() + "it is a piece, expected a whole matrix" + for_rule);
  }
  const MatrixShape matrix = tensor.matrix_shape();
  if (matrix.size() > 0 && !matrix.is_row_major && tensor.layout.strides()[0] != 1) {
    throw Error(tensor.context() + "it has " + order_text(tensor.layout) +
                ", expected its first axis to be the slowest or the fastest" + for_rule);
  }
}

/// Builds no message unless one is needed, as this may run for every tensor at every step.
void check_binding(const Device& device, const TensorEntry& tensor, const Binding& change) {
  const auto check = [&](const ViewRecord& view, DataType type, bool written, const char* role) {
    if (!view.given) return;
    try {
      check_alike(device, view, tensor.layout, role);
      check_type(view, type, role);
      if (written) check_writable(view, role);
    } catch (const Error& error) {
      throw Error(tensor.context() + error.what());
    }
  };
  check(change.weight.impl_record(), tensor.weight_type, true, "the weight");
  check(change.gradient.impl_record(), tensor.gradient_type, false, "the gradient");
}

}  // namespace

void check_name_length(const std::string& kind, const std::string& name) {
  if (name.size() > max_name_bytes) {
    throw Error(kind + " " + quote(name.substr(0, 40)) + ": the name has " +
                std::to_string(name.size()) + " bytes, expected at most " +
                std::to_string(max_name_bytes));
  }
}

MatrixShape TensorEntry::matrix_shape() const {
  const std::int64_t rows = layout.extents[0];
  const std::int64_t columns = rows == 0 ? 0 : layout.size() / rows;
  return {.rows = rows,
          .columns = columns,
          .is_row_major = rows == 1 || layout.strides()[0] == columns};
}

std::size_t TensorList::find_group(std::string_view name) const {
  return find_by_name(groups_, groups_by_name_, "group", name);
}

std::size_t TensorList::find_tensor(std::string_view name) const {
  return find_by_name(tensors_, tensors_by_name_, "tensor", name);
}

TensorList TensorList::with(const Device& device, std::span<const Group> groups) const {
  std::size_t count = tensors_.size();
  for (const Group& group : groups) count += group.impl_description().tensors.size();
  check_count("groups", groups_.size() + groups.size(), max_groups);
  check_count("tensors", count, max_tensors);

  TensorList larger = *this;
  larger.tensors_.reserve(count);
  larger.bindings_.reserve(count);
  for (const Group& group : groups) {
    const GroupDescription& given = group.impl_description();
    check_name("group", given.name);
    larger.groups_.push_back({.name = given.name, .rule = given.rule, .options = given.options});
    larger.groups_.back().check();
    for (const auto& tensor : given.tensors) larger.add_tensor(device, tensor);
  }
  larger.groups_by_name_ = index_by_name(larger.groups_, "group");
  larger.tensors_by_name_ = index_by_name(larger.tensors_, "tensor");
  for (std::size_t tensor = tensors_.size(); tensor < count; ++tensor) {
    larger.claim_weight(tensor, larger.bindings_[tensor].weight);
  }
  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    larger.check_gradient_is_apart(tensor, larger.bindings_[tensor].gradient);
  }
  return larger;
}

void TensorList::add_tensor(const Device& device, const GroupDescription::Tensor& given) {
  check_name("tensor", given.name);
  const ViewRecord& weight = given.weight.impl_record();
  const ViewRecord& gradient = given.gradient.impl_record();
  TensorEntry tensor{.name = given.name,
                     .weight_owner = weight.owner,
                     .gradient_owner = gradient.owner,
                     .group = static_cast<std::int32_t>(groups_.size() - 1),
                     .weight_type = weight.type,
                     .gradient_type = gradient.given ? gradient.type : weight.type,
                     .gradient_is_bound = gradient.given,
                     .gradient_is_writable = gradient.writable,
                     .decays = given.options.use_weight_decay,
                     .uses_trust_ratio = given.options.use_trust_ratio,
                     .callers_arrays = given.callers_arrays};
  tensor.layout = check_weight(device, weight, tensor.context() + "the weight");
  if (gradient.given) {
    const std::string what = tensor.context() + "the gradient";
    check_alike(device, gradient, tensor.layout, what);
    check_companion_type(gradient, weight.type, what);
  }
  check_master(tensor, groups_.back().options.master);
  if (given.options.piece) {
    tensor.piece = std::make_shared<const Piece>(*given.options.piece);
    check_piece(tensor);
  }
  if (is_matrix(tensor)) check_matrix(tensor, groups_.back().rule.name());
  tensors_.push_back(std::move(tensor));
  bindings_.push_back(
      {.weight = weight.data, .gradient = gradient.data, .has_gradient = gradient.given ? 1 : 0});
}

std::string TensorList::describe(std::size_t first_group, std::size_t first_tensor) const {
  std::string lines;
  for (const GroupEntry& group : std::span(groups_).subspan(first_group)) lines += group.describe();
  for (const TensorEntry& tensor : std::span(tensors_).subspan(first_tensor)) {
    lines += tensor.context() + "group " + quote(group_of(tensor).name) + ", " +
             to_text(tensor.weight_type) + " weight, " + to_text(tensor.gradient_type) +
             " gradient, " +
             (tensor.piece
                  ? "a piece of shape " + to_text(tensor.piece->global_shape)
                  : "shape " + to_text(tensor.layout.extents) + ", " + order_text(tensor.layout)) +
             (tensor.decays ? "" : ", no weight_decay") +
             (tensor.uses_trust_ratio ? "\n" : ", no trust_ratio\n");
  }
  return lines;
}

std::int64_t TensorList::weight_bytes(std::size_t tensor) const {
  return tensors_[tensor].layout.size() * size_of(tensors_[tensor].weight_type);
}

void TensorList::claim_weight(std::size_t tensor, const void* data) {
  if (const auto other = weights_.overlap(data, weight_bytes(tensor))) {
    throw Error(tensors_[tensor].context() + "the weight overlaps that of tensor " +
                quote(tensors_[static_cast<std::size_t>(*other)].name) +
                ", expected memory of its own");
  }
  weights_.insert(data, weight_bytes(tensor), static_cast<std::int32_t>(tensor));
}

void TensorList::check_gradient_is_apart(std::size_t tensor, const void* data) const {
  if (data == nullptr) return;
  const TensorEntry& entry = tensors_[tensor];
  if (const auto other =
          weights_.overlap(data, entry.layout.size() * size_of(entry.gradient_type))) {
    throw Error(entry.context() + "the gradient overlaps the weight of tensor " +
                quote(tensors_[static_cast<std::size_t>(*other)].name) +
                ", expected separate memory");
  }
}

Range TensorList::set_has_gradient(std::string_view name, bool has_gradient, bool only_changes) {
  const std::size_t tensor = find_tensor(name);
  if (has_gradient && !tensors_[tensor].gradient_is_bound) {
    throw Error(tensors_[tensor].context() + "no gradient is bound; give it one with rebind");
  }
  const std::int64_t flag = has_gradient ? 1 : 0;
  if (std::exchange(bindings_[tensor].has_gradient, flag) == flag && only_changes) return {};
  const auto index = static_cast<std::int64_t>(tensor);
  return {.begin = index, .end = index + 1};
}

/// All the old weights leave the map before any new one enters, so that tensors can trade places.
void TensorList::move_weights(std::span<const Binding> changes,
                              std::span<const std::size_t> indices) {
  std::vector<std::pair<std::size_t, void*>> moves;
  for (std::size_t k = 0; k < changes.size(); ++k) {
    const ViewRecord& weight = changes[k].weight.impl_record();
    if (weight.given && weight.data != bindings_[indices[k]].weight) {
      moves.emplace_back(indices[k], weight.data);
    }
  }
  for (const auto& [tensor, data] : moves) {
    weights_.erase(bindings_[tensor].weight, weight_bytes(tensor));
  }
  std::size_t claimed = 0;
  try {
    for (; claimed < moves.size(); ++claimed) {
      claim_weight(moves[claimed].first, moves[claimed].second);
    }
    for (std::size_t k = 0; k < changes.size(); ++k) {
      check_gradient_is_apart(indices[k], changes[k].gradient.impl_record().data);
    }
  } catch (...) {
    for (const auto& [tensor, data] : std::span(moves).first(claimed)) {
      weights_.erase(data, weight_bytes(tensor));
    }
    for (const auto& [tensor, data] : moves) claim_weight(tensor, bindings_[tensor].weight);
    throw;
  }
}

Range TensorList::rebind(const Device& device, std::span<const Binding> changes,
                         bool only_changes) {
  std::vector<std::size_t> indices;
  indices.reserve(changes.size());
  for (const Binding& change : changes) {
    indices.push_back(find_tensor(change.tensor));
    check_binding(device, tensors_[indices.back()], change);
  }
  std::vector<std::size_t> sorted = indices;
  std::sort(sorted.begin(), sorted.end());
  if (const auto twin = std::adjacent_find(sorted.begin(), sorted.end()); twin != sorted.end()) {
    throw Error(tensors_[*twin].context() + "it is repeated in one rebind, expected it once");
  }
  move_weights(changes, indices);

  Range changed{.begin = static_cast<std::int64_t>(tensors_.size()), .end = 0};
  for (std::size_t k = 0; k < changes.size(); ++k) {
    const ViewRecord& weight = changes[k].weight.impl_record();
    const ViewRecord& gradient = changes[k].gradient.impl_record();
    TensorEntry& tensor = tensors_[indices[k]];
    BindingRecord& binding = bindings_[indices[k]];
    const BindingRecord record{.weight = weight.given ? weight.data : binding.weight,
                               .gradient = gradient.data,
                               .has_gradient = gradient.given ? 1 : 0};
    if (weight.given) tensor.weight_owner = weight.owner;
    tensor.gradient_owner = gradient.owner;
    tensor.gradient_is_bound = gradient.given;
    tensor.gradient_is_writable = gradient.writable;
    if (std::exchange(binding, record) == record && only_changes) continue;
    const auto index = static_cast<std::int64_t>(indices[k]);
    changed = {.begin = std::min(changed.begin, index), .end = std::max(changed.end, index + 1)};
  }
  return changed;
}

}  // namespace fusestep::detail
