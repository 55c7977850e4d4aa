// SPDX-License-Identifier: Apache-2.0
#include "state/tensor_list.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <numeric>
#include <utility>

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

std::size_t hash_of_name(std::string_view name) { return std::hash<std::string_view>()(name); }

template <class Entry>
NameIndex::const_iterator look_up(const std::vector<Entry>& entries, const NameIndex& index,
                                  std::string_view name) {
  const auto [first, last] = index.equal_range(hash_of_name(name));
  const auto found = std::find_if(
      first, last, [&](const auto& each) { return entries[each.second].name == name; });
  return found == last ? index.end() : found;
}

template <class Entry>
void index_from(std::size_t first, const std::vector<Entry>& entries, NameIndex& index,
                const std::string& kind) {
  for (std::size_t k = first; k < entries.size(); ++k) {
    const std::string& name = entries[k].name;
    if (look_up(entries, index, name) != index.end())
      throw Error(kind + " " + quote(name) + ": the name is repeated, expected a unique one");
    index.emplace(hash_of_name(name), static_cast<std::uint32_t>(k));
  }
}

template <class Entry>
void drop_last(std::vector<Entry>& entries, NameIndex& index) {
  const auto found = look_up(entries, index, entries.back().name);
  if (found != index.end() && found->second + 1 == entries.size()) index.erase(found);
  entries.pop_back();
}

template <class Entry>
std::size_t find_by_name(const std::vector<Entry>& entries, const NameIndex& index,
                         const char* kind, std::string_view name) {
  const auto found = look_up(entries, index, name);
  if (found == index.end())
    throw Error(std::string("the optimizer has no ") + kind + " " + quote(name));
  return found->second;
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

void TensorList::append(const Device& device, std::span<const Group> groups) {
  const std::size_t first_group = groups_.size();
  const std::size_t first = tensors_.size();
  std::size_t count = first;
  for (const Group& group : groups) count += group.impl_description().tensors.size();
  check_count("groups", first_group + groups.size(), max_groups);
  check_count("tensors", count, max_tensors);

  make_room(tensors_, count - first);
  make_room(bindings_, count - first);
  can_zero_in_passing_.reset();
  for (const Group& group : groups) {
    const GroupDescription& given = group.impl_description();
    check_name("group", given.name);
    groups_.push_back(
        {.name = given.name, .rule = given.rule, .options = flattened(given.options)});
    groups_.back().check();
    groups_.back().check_schedule_applies();
    for (const auto& tensor : given.tensors) add_tensor(device, tensor);
  }
  index_from(first_group, groups_, groups_by_name_, "group");
  index_from(first, tensors_, tensors_by_name_, "tensor");
  for (std::size_t tensor = first; tensor < count; ++tensor)
    claim_weight(tensor, bindings_[tensor]);

  const auto check_reads = [&](std::size_t tensor) {
    check_gradient_is_apart(tensor, bindings_[tensor]);
    check_cells_are_apart(tensor);
  };
  if (first > 0 && !read_arrays_) {
    read_arrays_.emplace();
    for (std::size_t tensor = 0; tensor < first; ++tensor) note_read_arrays(tensor, *read_arrays_);
  }
  for (std::size_t tensor = first; tensor < count; ++tensor) {
    check_reads(tensor);
    if (!read_arrays_) continue;
    if (const auto reader = read_arrays_->overlap(weight_footprint(tensor, bindings_[tensor])))
      check_reads(static_cast<std::size_t>(*reader));
    note_read_arrays(tensor, *read_arrays_);
  }
}

void TensorList::keep_groups(std::size_t count) {
  read_arrays_.reset();
  while (!tensors_.empty() && std::cmp_greater_equal(tensors_.back().group, count)) {
    const std::size_t tensor = tensors_.size() - 1;
    if (tensor < bindings_.size()) {
      release_weight(tensor, bindings_.back());
      bindings_.pop_back();
    }
    if (!with_cells_.empty() && with_cells_.back() == tensor) with_cells_.pop_back();
    drop_last(tensors_, tensors_by_name_);
  }
  while (groups_.size() > count) drop_last(groups_, groups_by_name_);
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

void TensorList::use_views(Use use, std::size_t first_tensor) const {
  if (!may_have_dual_views_ && with_cells_.empty()) return;
  for (const TensorEntry& tensor : std::span(tensors_).subspan(first_tensor)) {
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

void TensorList::release_weight(std::size_t tensor, const BindingRecord& binding) {
  weights_.erase(weight_footprint(tensor, binding), static_cast<std::int32_t>(tensor));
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

bool TensorList::can_zero_in_passing() {
  if (can_zero_in_passing_) return *can_zero_in_passing_;
  AddressMap gradients;
  for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    const Footprint array = gradient_footprint(tensor, bindings_[tensor]);
    if (array.data == nullptr || array.size == 0) continue;
    const Strides* strides = array.strides;
    if ((strides != nullptr && (repeats_elements(*strides) || strides->crossed_axis() != 0)) ||
        gradients.overlap(array)) {
      return can_zero_in_passing_.emplace(false);
    }
    gradients.insert(array, static_cast<std::int32_t>(tensor));
  }
  // The update may read a limit after it has zeroed a gradient.
  bool are_apart = true;
  for (const std::size_t tensor : with_cells_) {
    for_each_limit(tensor, [&](const char* /*role*/, const Footprint& array) {
      are_apart = are_apart && !gradients.overlap(array);
    });
  }
  return can_zero_in_passing_.emplace(are_apart);
}

void TensorList::for_each_limit(std::size_t tensor, const VisitArray& visit) const {
  const TensorEntry& entry = tensors_[tensor];
  for (std::size_t k = 0; k < CellViews::roles.size() && entry.cells; ++k) {
    const ViewRecord& view = entry.cells->views.at(k);
    if (view.data == nullptr) continue;
    visit(CellViews::roles.at(k), {view.data, size_of(view.type), entry.layout.size(),
                                   strides_->on_host(entry.cells->strides.at(k))});
  }
}

void TensorList::check_cells_are_apart(std::size_t tensor) const {
  for_each_limit(tensor, [&](const char* role, const Footprint& array) {
    check_is_apart(tensor, role, array);
  });
}

void TensorList::note_read_arrays(std::size_t tensor, AddressMap& arrays) const {
  const auto note = [&](const char* /*role*/, const Footprint& array) {
    if (array.data != nullptr) arrays.insert(array, static_cast<std::int32_t>(tensor));
  };
  note("gradient", gradient_footprint(tensor, bindings_[tensor]));
  for_each_limit(tensor, note);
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
  for (const auto& [tensor, record] : moves) release_weight(tensor, bindings_[tensor]);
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
    for (const auto& [tensor, record] : std::span(moves).first(claimed))
      release_weight(tensor, record);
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
  read_arrays_.reset();

  Range changed{.begin = static_cast<std::int64_t>(tensors_.size()), .end = 0};
  for (std::size_t k = 0; k < changes.size(); ++k) {
    const ViewRecord& weight = changes[k].weight.impl_record();
    const ViewRecord& gradient = changes[k].gradient.impl_record();
    TensorEntry& tensor = tensors_[indices[k]];
    if (weight.given) tensor.weight_owner = ViewOwner(weight);
    tensor.gradient_owner = ViewOwner(gradient);
    tensor.gradient_is_bound = gradient.given;
    tensor.gradient_is_writable = gradient.writable;
    if (bindings_[indices[k]] != records[k]) can_zero_in_passing_.reset();
    if (std::exchange(bindings_[indices[k]], records[k]) == records[k] && only_changes) continue;
    const auto index = static_cast<std::int64_t>(indices[k]);
    changed = {.begin = std::min(changed.begin, index), .end = std::max(changed.end, index + 1)};
  }
  return changed;
}

}  // namespace fusestep::detail
