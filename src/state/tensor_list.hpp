// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"
#include "plan/layout.hpp"
#include "state/settings.hpp"
#include "state/view_checks.hpp"

#include <fusestep/group.hpp>
#include <fusestep/optimizer.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

inline constexpr std::size_t max_tensors = 10'000'000;
inline constexpr std::size_t max_groups = 100'000;
inline constexpr std::size_t max_name_bytes = 4096;

void check_name_length(const std::string& kind, const std::string& name);

struct TensorEntry {
  std::string name;
  Layout layout;  ///< of this rank's View
  std::shared_ptr<const Piece> piece;
  std::shared_ptr<const void> weight_owner;
  std::shared_ptr<const void> gradient_owner;
  std::int32_t group = 0;
  DataType weight_type{};
  DataType gradient_type{};
  bool gradient_is_bound = false;
  bool gradient_is_writable = true;
  bool decays = true;
  bool uses_trust_ratio = true;
  std::uint8_t callers_arrays = 0;  ///< those asked for; its TensorRecord has those granted

  /// How a message about the tensor begins.
  [[nodiscard]] std::string context() const { return "tensor " + quote(name) + ": "; }
  [[nodiscard]] MatrixShape matrix_shape() const;
};

/// The groups and tensors as the caller gave them, checked, on the host.
class TensorList {
 public:
  [[nodiscard]] const std::vector<GroupEntry>& groups() const { return groups_; }
  [[nodiscard]] const std::vector<TensorEntry>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<BindingRecord>& bindings() const { return bindings_; }
  [[nodiscard]] const GroupEntry& group_of(const TensorEntry& tensor) const {
    return groups_[static_cast<std::size_t>(tensor.group)];
  }

  /// Whether the tensor's rule updates it as a whole.
  [[nodiscard]] bool is_matrix(const TensorEntry& tensor) const {
    return group_of(tensor).kind().update_matrix != nullptr;
  }

  /// Both throw for an unknown name.
  [[nodiscard]] std::size_t find_group(std::string_view name) const;
  [[nodiscard]] std::size_t find_tensor(std::string_view name) const;

  /// A copy with these groups too.
  [[nodiscard]] TensorList with(const Device& device, std::span<const Group> groups) const;
  /// What ranks must agree on, from the given group and tensor on.
  [[nodiscard]] std::string describe(std::size_t first_group, std::size_t first_tensor) const;

  void replace_group(std::size_t index, const GroupEntry& group) { groups_[index] = group; }

  // These return the tensors whose BindingRecord may have changed. Without `only_changes`, that is
  // all that they were given.
  Range set_has_gradient(std::string_view name, bool has_gradient, bool only_changes);
  Range rebind(const Device& device, std::span<const Binding> changes, bool only_changes);

 private:
  void add_tensor(const Device& device, const GroupDescription::Tensor& given);
  void claim_weight(std::size_t tensor, const void* data);
  void check_gradient_is_apart(std::size_t tensor, const void* data) const;
  void move_weights(std::span<const Binding> changes, std::span<const std::size_t> indices);
  [[nodiscard]] std::int64_t weight_bytes(std::size_t tensor) const;

  std::vector<GroupEntry> groups_;
  std::vector<TensorEntry> tensors_;
  std::vector<BindingRecord> bindings_;
  std::vector<std::uint32_t> groups_by_name_;
  std::vector<std::uint32_t> tensors_by_name_;
  AddressMap weights_;
};

}  // namespace fusestep::detail
