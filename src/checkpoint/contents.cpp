// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/contents.hpp"

#include "checkpoint/changed_settings.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/sound_state.hpp"

#include <bit>
#include <utility>

namespace fusestep::detail {
namespace {

hdf5::Attributes attributes_of(const NamedNumbers& numbers) {
  hdf5::Attributes attributes;
  for (const auto& [name, number] : numbers) {
    attributes[name] = std::visit([](auto value) { return Value(value); }, number);
  }
  return attributes;
}

hdf5::Attributes attributes_of_tensor(const OptimizerState& state, const StateAccess& access,
                                      const Progress& progress) {
  hdf5::Attributes attributes = membership_of(state, access.entry());
  attributes[steps_attribute] = progress.steps;
  if (progress.noise_key != 0)
    attributes[noise_attribute] = std::bit_cast<std::int64_t>(progress.noise_key);
  if (access.entry().matrices != Matrices::filter)
    attributes[matrices_attribute] = std::string(name_of(access.entry().matrices));
  if (access.has_coded_moments()) attributes[coded_attribute] = code_order_of(access.entry());
  return attributes;
}

/// What this rank saves of one tensor.
class TensorShare {
 public:
  TensorShare(const OptimizerState& state, std::size_t tensor)
      : access_(std::make_shared<const StateAccess>(state, tensor)) {
    access_->follow_weight();
    if (saves(TensorArray::weight))
      block_layout_ = block_layout_of(access_->entry(), Extent::weight);
  }

  [[nodiscard]] const StateAccess& access() const { return *access_; }

  [[nodiscard]] hdf5::Slice slice(const ArrayRow& row, bool allows_non_finite) const {
    const TensorArray array = row.array;
    if (!saves(array)) return {};
    const auto access =
        row.copy == 0 ? access_ : std::make_shared<const StateAccess>(access_->at(row));
    const Extent extent = access_->extent_of(array);
    hdf5::Slice slice{.block_layout = extent == Extent::weight
                                          ? block_layout_
                                          : block_layout_of(access_->entry(), extent),
                      .range = access_->owned(array),
                      .data = data_of(*access, array)};
    if (!allows_non_finite) require_sound_state(slice, access, array);
    if (slice.data != nullptr) return slice;
    slice.copy = [access, array](const Selection& elements, std::byte* host) {
      const auto [part, range] = access->select(elements);
      part.read(array, range, host);
    };
    return slice;
  }

 private:
  [[nodiscard]] bool saves(TensorArray array) const {
    return access_->is_first_holder(array) && !access_->owned(array).empty();
  }

  std::shared_ptr<const StateAccess> access_;
  std::shared_ptr<const hdf5::BlockLayout> block_layout_;
};

}  // namespace

void Contents::add_group(const std::string& path, hdf5::Attributes attributes) {
  if (is_root_) add_node(catalog, path).attributes = std::move(attributes);
}

void Contents::add_array(const std::string& path, const hdf5::ArrayType& type, hdf5::Slice share,
                         hdf5::Attributes attributes) {
  share.array = arrays_++;
  if (is_root_) add_node(catalog, path) = {std::move(attributes), type, share.array};
  if (!share.range.empty()) slices.push_back(std::move(share));
}

void Contents::add_optimizer(const hdf5::OptimizerPaths& paths, const OptimizerState& state,
                             const Scalars& scalars, bool allows_non_finite) {
  add_group(paths.root, attributes_of(scalars.counters));
  hdf5::Attributes settings = attributes_of(scalars.settings);
  settings[hdf5::given_attribute] = text_of_given(state.given.of_options());
  add_group(paths.settings(), std::move(settings));
  for (std::size_t index = 0; index < scalars.groups.size(); ++index) {
    const GroupEntry& group = state.list.groups()[index];
    hdf5::Attributes attributes = attributes_of(scalars.groups[index]);
    attributes[rule_attribute] = std::string(group.rule.name());
    attributes[hdf5::given_attribute] = text_of_given(state.given.of_group(index));
    add_group(paths.group(group.name), std::move(attributes));
  }
  if (state.search) {
    add_group(paths.search(), attributes_of(scalars.search));
    for (const SearchArray& array : state.search->arrays())
      add_array(hdf5::child_path(paths.search(), array.name), array_of(array),
                slice_of(state, array, true));
  }
  for (std::size_t tensor = 0; tensor < scalars.progress.size(); ++tensor) {
    const TensorShare share(state, tensor);
    const StateAccess& access = share.access();
    const TensorEntry& entry = access.entry();
    const Progress& progress = scalars.progress[tensor];
    for (const ArrayRow& row : entry.arrays->rows) {
      if (row.array == TensorArray::window && scalars.in_window[tensor] == 0) continue;
      hdf5::Attributes attributes;
      if (row.array == TensorArray::weight)
        attributes = attributes_of_tensor(state, access, progress);
      if ((progress.following & access.following_bit(row.array)) != 0)
        attributes[follows_attribute] = std::int64_t{1};
      add_array(paths.array(row.name, entry.name), array_of(entry, row.extent, row.plain_type),
                share.slice(row, allows_non_finite), std::move(attributes));
    }
  }
}

void Contents::add_weights(const hdf5::OptimizerPaths& paths, const OptimizerState& state) {
  add_group(paths.root);
  for (std::size_t tensor = 0; tensor < state.list.tensors().size(); ++tensor) {
    const TensorShare share(state, tensor);
    const TensorEntry& entry = share.access().entry();
    add_array(paths.array(hdf5::weight_kind, entry.name),
              array_of(entry, Extent::weight, share.access().type_of(TensorArray::master)),
              share.slice({.array = TensorArray::master}, false));
  }
}

}  // namespace fusestep::detail
