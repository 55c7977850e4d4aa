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

/// Builds no message unless one is needed, as this may run for every tensor at every step.
void check_binding(const Device& device, const TensorEntry& tensor, const Binding& change) {
  const auto check = [&](const ViewRecord& view, DataType type, bool written, const char* role) {
    if (!view.given) return;
    try {
      check_alike(device, view, tensor.layout, role);
      check_distinct(view, tensor.layout, role);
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

std::size_t TensorList::find_group(std::string_view name) const {
  return find_by_name(groups_, groups_by_name_, "group", name);
}

std::size_t TensorList::find_tensor(std::string_view name) const {
  return find_by_name(tensors_, tensors_by_name_, "tensor", name);
}

Placement TensorList::placement_of(const Device& device, const TensorEntry& tensor,
                                   const std::array<std::int64_t, max_rank>& strides) const {
  if (tensor.layout.size() == 0) return {};
  Placement placement{
      .strides = strides_->on_device(device, strides_of({.strides = strides}, tensor.layout))};
  if (tensor.piece) {
    const std::vector<std::int64_t>& offsets = tensor.piece->offsets;
    placement.start =
        std::inner_product(offsets.begin(), offsets.end(), strides.begin(), std::int64_t{0});
  }
  return placement;
}

TensorList TensorList::with(const Device& device, std::span<const Group> groups) const {
  std::size_t count = tensors_.size();
  for (const Group& group : groups) count += group.impl_description().tensors.size();
  check_count("groups", groups_.size() + groups.size(), max_groups);
  check_count("tensors", count, max_tensors);

  TensorList larger = *this;
  larger.tensors_.reserve(count);
  larger.bindings_.reserve(count);
  larger.has_separate_gradients_.reset();
  for (const Group& group : groups) {
    const GroupDescription& given = group.impl_description();
    check_name("group", given.name);
    larger.groups_.push_back(
        {.name = given.name, .rule = given.rule, .options = flattened(given.options)});
    larger.groups_.back().check();
    larger.groups_.back().check_schedule_applies();
    for (const auto& tensor : given.tensors) larger.add_tensor(device, tensor);
  }
  larger.groups_by_name_ = index_by_name(larger.groups_, "group");
  larger.tensors_by_name_ = index_by_name(larger.tensors_, "tensor");
  for (std::size_t tensor = tensors_.size(); tensor < count; ++tensor) {
    larger.claim_weight(tensor, larger.bindings_[tensor]);
  }
  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    larger.check_gradient_is_apart(tensor, larger.bindings_[tensor]);
    larger.check_cells_are_apart(tensor);
  }
  return larger;
}

void TensorList::add_tensor(const Device& device, const GroupDescription::Tensor& given) {
  check_name("tensor", given.name);
  TensorEntry& tensor = tensors_.emplace_back(
      make_tensor_entry(device, given, groups_.back(), *strides_, array_tables_));
  tensor.group = static_cast<std::int32_t>(groups_.size() - 1);
  bindings_.push_back(
      bound(device, tensor, {}, given.weight.impl_record(), given.gradient.impl_record()));
  if (tensor.cells) with_cells_.push_back(tensors_.size() - 1);
}

BindingRecord TensorList::bound(const Device& device, const TensorEntry& tensor,
                                BindingRecord record, const ViewRecord& weight,
                                const ViewRecord& gradient) {
  const auto strides_on_device = [&](const ViewRecord& view) -> const Strides* {
    may_have_dual_views_ = may_have_dual_views_ || view.use_device_side != nullptr;
    if (!view.given || tensor.layout.is_ordered_as(view.strides)) return nullptr;
    return strides_->on_device(device, strides_of(view, tensor.layout));
  };
  if (weight.given) {
    record.weight = weight.data;
    record.weight_strides = strides_on_device(weight);
  }
  record.gradient = gradient.data;
  record.gradient_strides = strides_on_device(gradient);
  record.has_gradient = gradient.given ? 1 : 0;
  return record;
}

void TensorList::share_block(std::size_t tensor, std::shared_ptr<const Holders> holders,
                             std::int64_t largest_block) {
  std::shared_ptr<const PieceEntry>& piece = tensors_[tensor].piece;
  piece = std::make_shared<const PieceEntry>(
      PieceEntry{piece->global_shape, piece->offsets, std::move(holders), largest_block});
}

void TensorList::use_views(Use use) const {
  if (!may_have_dual_views_ && with_cells_.empty()) return;
  for (const TensorEntry& tensor : tensors_) {
    if (use != Use::writes_gradients)
      tensor.weight_owner.use(use == Use::writes_weights || use == Use::steps);
    if (use == Use::writes_gradients || use == Use::steps) {
      tensor.gradient_owner.use(use == Use::writes_gradients);
    }
    if ((use != Use::steps && use != Use::reads_limits) || !tensor.cells) continue;
    for (const ViewRecord& view : tensor.cells->views) ViewOwner(view).use(false);
  }
}

std::string TensorList::describe(std::size_t first_group, std::size_t first_tensor) const {
  std::string lines;
  for (const GroupEntry& group : std::span(groups_).subspan(first_group)) lines += group.describe();
  for (const TensorEntry& tensor : std::span(tensors_).subspan(first_tensor)) {
    lines +=
        tensor.context() + "group " + quote(group_of(tensor).name) + ", " +
        to_text(tensor.weight_type) + " weight, " + to_text(tensor.gradient_type) + " gradient, " +
        (tensor.piece ? "a piece of shape " +
                            shape_text(tensor.piece->global_shape, tensor.layout.is_complex)
                      : "shape " + shape_text(tensor.layout.extents, tensor.layout.is_complex) +
                            ", " + order_text(tensor.layout) + tensor.limits_text()) +
        (tensor.matrices == Matrices::filter
             ? ""
             : ", matrices " + std::string(name_of(tensor.matrices))) +
        (tensor.decays ? "" : ", no weight_decay") +
        (tensor.uses_trust_ratio ? "\n" : ", no trust_ratio\n");
  }
  return lines;
}

Footprint TensorList::weight_footprint(std::size_t tensor, const BindingRecord& binding) const {
  return {binding.weight, size_of(tensors_[tensor].weight_type), tensors_[tensor].layout.size(),
          strides_->on_host(binding.weight_strides)};
}

void TensorList::claim_weight(std::size_t tensor, const BindingRecord& binding) {
  const Footprint weight = weight_footprint(tensor, binding);
  if (const auto other = weights_.overlap(weight)) {
    throw Error(tensors_[tensor].context() + "the weight overlaps that of tensor " +
                quote(tensors_[static_cast<std::size_t>(*other)].name) +
                ", expected memory of its own");
  }
  weights_.insert(weight, static_cast<std::int32_t>(tensor));
}

void TensorList::check_is_apart(std::size_t tensor, const char* role,
                                const Footprint& array) const {
  if (array.data == nullptr) return;
  if (const auto other = weights_.overlap(array)) {
    throw Error(tensors_[tensor].context() + "the " + role + " overlaps the weight of tensor " +
                quote(tensors_[static_cast<std::size_t>(*other)].name) +
                ", expected separate memory");
  }
}

Footprint TensorList::gradient_footprint(std::size_t tensor, const BindingRecord& binding) const {
  return {binding.gradient, size_of(tensors_[tensor].gradient_type), tensors_[tensor].layout.size(),
          strides_->on_host(binding.gradient_strides)};
}

void TensorList::check_gradient_is_apart(std::size_t tensor, const BindingRecord& binding) const {
  check_is_apart(tensor, "gradient", gradient_footprint(tensor, binding));
}

void TensorList::check_gradients_are_writable() const {
  for (const TensorEntry& tensor : tensors_) {
    if (!tensor.gradient_is_writable) {
      throw Error(tensor.context() +
                  "the gradient is const, expected one that zero_grad can write");
    }
  }
}

bool TensorList::has_separate_gradients() {
  if (has_separate_gradients_) return *has_separate_gradients_;
  AddressMap gradients;
  // A per-cell limit may share memory with a gradient, and the update reads it after the gradient.
  bool are_separate = with_cells_.empty();
  for (std::size_t tensor = 0; tensor < tensors_.size() && are_separate; ++tensor) {
    const Footprint array = gradient_footprint(tensor, bindings_[tensor]);
    if (array.data == nullptr || array.size == 0) continue;
    are_separate = !(array.strides != nullptr && repeats_elements(*array.strides)) &&
                   !gradients.overlap(array);
    if (are_separate) gradients.insert(array, static_cast<std::int32_t>(tensor));
  }
  return has_separate_gradients_.emplace(are_separate);
}

void TensorList::check_cells_are_apart(std::size_t tensor) const {
  const TensorEntry& entry = tensors_[tensor];
  for (std::size_t k = 0; k < CellViews::roles.size() && entry.cells; ++k) {
    const ViewRecord& view = entry.cells->views.at(k);
    const Strides strides = strides_of(view, entry.layout);
    check_is_apart(tensor, CellViews::roles.at(k),
                   {view.data, size_of(view.type), entry.layout.size(), &strides});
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
void TensorList::move_weights(std::span<const BindingRecord> records,
                              std::span<const std::size_t> indices) {
  std::vector<std::pair<std::size_t, BindingRecord>> moves;
  for (std::size_t k = 0; k < records.size(); ++k) {
    const BindingRecord& former = bindings_[indices[k]];
    if (records[k].weight != former.weight || records[k].weight_strides != former.weight_strides) {
      moves.emplace_back(indices[k], records[k]);
    }
  }
  for (const auto& [tensor, record] : moves) {
    weights_.erase(weight_footprint(tensor, bindings_[tensor]));
  }
  std::size_t claimed = 0;
  try {
    for (; claimed < moves.size(); ++claimed) {
      claim_weight(moves[claimed].first, moves[claimed].second);
    }
    for (std::size_t k = 0; k < records.size(); ++k)
      check_gradient_is_apart(indices[k], records[k]);
    if (!moves.empty()) {
      for (const std::size_t tensor : with_cells_) check_cells_are_apart(tensor);
    }
  } catch (...) {
    for (const auto& [tensor, record] : std::span(moves).first(claimed)) {
      weights_.erase(weight_footprint(tensor, record));
    }
    for (const auto& [tensor, record] : moves) claim_weight(tensor, bindings_[tensor]);
    throw;
  }
}

Range TensorList::rebind(const Device& device, std::span<const Binding> changes,
                         bool only_changes) {
  std::vector<std::size_t> indices;
  std::vector<BindingRecord> records;
  indices.reserve(changes.size());
  records.reserve(changes.size());
  for (const Binding& change : changes) {
    const std::size_t index = indices.emplace_back(find_tensor(change.tensor));
    check_binding(device, tensors_[index], change);
    records.push_back(bound(device, tensors_[index], bindings_[index], change.weight.impl_record(),
                            change.gradient.impl_record()));
  }
  std::vector<std::size_t> sorted = indices;
  std::sort(sorted.begin(), sorted.end());
  if (const auto twin = std::adjacent_find(sorted.begin(), sorted.end()); twin != sorted.end()) {
    throw Error(tensors_[*twin].context() + "it is repeated in one rebind, expected it once");
  }
  move_weights(records, indices);

  Range changed{.begin = static_cast<std::int64_t>(tensors_.size()), .end = 0};
  for (std::size_t k = 0; k < changes.size(); ++k) {
    const ViewRecord& weight = changes[k].weight.impl_record();
    const ViewRecord& gradient = changes[k].gradient.impl_record();
    TensorEntry& tensor = tensors_[indices[k]];
    if (weight.given) tensor.weight_owner = ViewOwner(weight);
    tensor.gradient_owner = ViewOwner(gradient);
    tensor.gradient_is_bound = gradient.given;
    tensor.gradient_is_writable = gradient.writable;
    if (bindings_[indices[k]] != records[k]) has_separate_gradients_.reset();
    if (std::exchange(bindings_[indices[k]], records[k]) == records[k] && only_changes) continue;
    const auto index = static_cast<std::int64_t>(indices[k]);
    changed = {.begin = std::min(changed.begin, index), .end = std::max(changed.end, index + 1)};
  }
  return changed;
}

}  // namespace fusestep::detail
