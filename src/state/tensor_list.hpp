// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"
#include "state/address_map.hpp"
#include "state/settings.hpp"
#include "state/strides_table.hpp"
#include "state/tensor_entry.hpp"

#include <fusestep/group.hpp>
#include <fusestep/optimizer.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace fusestep::detail {

inline constexpr std::size_t max_tensors = 10'000'000;
inline constexpr std::size_t max_groups = 100'000;
inline constexpr std::size_t max_name_bytes = 4096;

void check_name_length(const std::string& kind, const std::string& name);

/// Reserves room for `more` elements, in steps that keep repeated growth linear.
template <class T>
void make_room(std::vector<T>& all, std::size_t more) {
  if (all.size() + more > all.capacity()) all.reserve(all.size() + std::max(all.size(), more));
}

/// What a call does with the caller's Views.
enum class Use : std::uint8_t {
  reads_weights,
  reads_limits,
  writes_weights,
  writes_gradients,
  steps
};

/// Indices by the hash of their names, which are not stored again.
using NameIndex = std::unordered_multimap<std::size_t, std::uint32_t>;

/// The groups and tensors as the caller gave them, checked, on the host.
class TensorList {
 public:
  [[nodiscard]] const std::vector<GroupEntry>& groups() const { return groups_; }
  [[nodiscard]] const std::vector<TensorEntry>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<BindingRecord>& bindings() const { return bindings_; }
  [[nodiscard]] const GroupEntry& group_of(const TensorEntry& tensor) const {
    return groups_[static_cast<std::size_t>(tensor.group)];
  }

  /// The tensors that have limits for each cell.
  [[nodiscard]] const std::vector<std::size_t>& with_cells() const { return with_cells_; }
  [[nodiscard]] StridesTable& strides() const { return *strides_; }

  /// Where this rank's elements of the tensor lie in a whole array that has these strides.
  [[nodiscard]] Placement placement_of(const Device& device, const TensorEntry& tensor,
                                       const std::array<std::int64_t, max_rank>& strides) const;

  /// Both throw for an unknown name.
  [[nodiscard]] std::size_t find_group(std::string_view name) const;
  [[nodiscard]] std::size_t find_tensor(std::string_view name) const;

  /// Takes time for the new tensors alone. After a failure, call `keep_groups`.
  void append(const Device& device, std::span<const Group> groups);
  /// Drops all but the first groups.
  void keep_groups(std::size_t count);
  /// What ranks must agree on, from the given group and tensor on.
  [[nodiscard]] std::string describe(std::size_t first_group, std::size_t first_tensor) const;

  void take_as_filter(std::size_t tensor) { tensors_[tensor].matrices = Matrices::filter; }
  void replace_group(std::size_t index, const GroupEntry& group) { groups_[index] = group; }
  /// Takes another order of the axes, which numbers this rank's elements as the present one does.
  void reorder(std::size_t tensor, const Layout& layout) { tensors_[tensor].layout = layout; }
  /// See PieceEntry.
  void share_block(std::size_t tensor, std::shared_ptr<const Holders> holders,
                   std::int64_t largest_block);
  /// See ViewOwner::use.
  void use_views(Use use, std::size_t first_tensor = 0) const;
  /// For `zero_grad`.
  void check_gradients_are_writable() const;
  /// Whether a kernel may zero each chunk of a gradient once it has read it. It may not if that
  /// memory is read again, which the caller may arrange, or if the gradient is crossed.
  [[nodiscard]] bool can_zero_in_passing();

  // These return the range of tensors whose BindingRecord may have changed. Without `only_changes`,
  // it covers every tensor that was named.
  Range set_has_gradient(std::string_view name, bool has_gradient, bool only_changes);
  Range rebind(const Device& device, std::span<const Binding> changes, bool only_changes);

 private:
  void add_tensor(const Device& device, const GroupDescription::Tensor& given);
  /// `record` with these Views. It keeps its weight if none is given.
  BindingRecord bound(const Device& device, const TensorEntry& tensor, BindingRecord record,
                      const ViewRecord& weight, const ViewRecord& gradient);
  [[nodiscard]] Footprint weight_footprint(std::size_t tensor, const BindingRecord& binding) const;
  [[nodiscard]] Footprint gradient_footprint(std::size_t tensor,
                                             const BindingRecord& binding) const;
  void claim_weight(std::size_t tensor, const BindingRecord& binding);
  void release_weight(std::size_t tensor, const BindingRecord& binding);
  void check_is_apart(std::size_t tensor, const char* role, const Footprint& array) const;
  void check_gradient_is_apart(std::size_t tensor, const BindingRecord& binding) const;
  using VisitArray = std::function<void(const char* role, const Footprint& array)>;
  void for_each_limit(std::size_t tensor, const VisitArray& visit) const;
  void check_cells_are_apart(std::size_t tensor) const;
  void note_read_arrays(std::size_t tensor, AddressMap& arrays) const;
  void move_weights(std::span<const BindingRecord> records, std::span<const std::size_t> indices);

  std::vector<GroupEntry> groups_;
  std::vector<TensorEntry> tensors_;
  std::vector<BindingRecord> bindings_;
  NameIndex groups_by_name_;
  NameIndex tensors_by_name_;
  std::shared_ptr<StridesTable> strides_ = std::make_shared<StridesTable>();
  std::vector<std::shared_ptr<const ArrayTable>> array_tables_;
  AddressMap weights_;
  /// The gradients and limits, which no new weight may overlap. It is kept only from one `append`
  /// to the next, since `rebind` should not pay for it.
  std::optional<AddressMap> read_arrays_;
  std::vector<std::size_t> with_cells_;
  bool may_have_dual_views_ = false;
  std::optional<bool> can_zero_in_passing_;  // cached until the bindings change
};

}  // namespace fusestep::detail
