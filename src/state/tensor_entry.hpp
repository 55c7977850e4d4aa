// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"
#include "plan/holders.hpp"
#include "plan/layout.hpp"
#include "state/array_table.hpp"
#include "state/matrices.hpp"
#include "state/settings.hpp"
#include "state/strides_table.hpp"
#include "state/view_checks.hpp"

#include <fusestep/group.hpp>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

namespace fusestep::detail {

/// A Piece with an offset on every axis, of which a complex tensor has one more.
struct PieceEntry {
  std::vector<std::int64_t> global_shape;
  std::vector<std::int64_t> offsets;
  std::shared_ptr<const Holders> holders{};  ///< null if no two ranks share a block
  std::int64_t largest_block = 0;            ///< with holders: the size of the largest on any rank
};

/// Checks `piece` against a block of this layout. An error begins with `context`.
PieceEntry checked_piece(const Layout& layout, const Piece& piece, const std::string& context);

/// The caller's bounds and factors for each cell.
struct CellViews {
  static constexpr std::array roles{"lower_bound", "upper_bound", "step_factor"};

  std::array<ViewRecord, roles.size()> views;
  std::array<const Strides*, roles.size()> strides{};  ///< as the StridesTable has them
  DeviceArray<CellLimits> on_device{};
  Buffer are_crossed{};  ///< see CellLimits
};

/// Whether an array is divided among ranks with the weights, and not whole on every rank.
constexpr bool is_sharded(Extent extent) {
  return extent == Extent::weight || is_of_blocks(extent);
}

/// A tensor as the caller gave it, checked.
struct TensorEntry {
  std::string name;
  Layout layout;  ///< of this rank's first View of the weight
  std::shared_ptr<const PieceEntry> piece;
  std::shared_ptr<const CellViews> cells;
  std::shared_ptr<const ArrayTable> arrays{};
  std::shared_ptr<const BlockGrid> grid{};  ///< if its form has `matrices`
  ViewOwner weight_owner;
  ViewOwner gradient_owner;
  std::int32_t group = 0;
  DataType weight_type{};
  DataType gradient_type{};
  bool gradient_is_bound = false;
  bool gradient_is_writable = true;
  bool decays = true;
  bool uses_trust_ratio = true;
  /// It stays `automatic` only while that is an error, and the grid is then a filter's. The error
  /// waits for the first step, since a load may settle it.
  Matrices matrices = Matrices::filter;

  /// How a message about the tensor begins.
  [[nodiscard]] std::string context() const { return "tensor " + quote(name) + ": "; }
  [[nodiscard]] const RuleForm& form() const { return *arrays->form; }
  [[nodiscard]] const std::vector<std::int64_t>& whole_extents() const {
    return piece ? piece->global_shape : layout.extents;
  }
  [[nodiscard]] TensorShape whole_shape() const;
  /// Whether the first axis of this rank's block is its slowest.
  [[nodiscard]] bool is_row_major() const;
  /// That of this rank's block for the weight's extent.
  [[nodiscard]] Layout layout_of(Extent extent) const;
  /// The elements of an array that go with these weights. All of them do, unless `is_sharded`.
  [[nodiscard]] Range part_of(Extent extent, Range weights) const;
  /// Names the tensor's per-cell limits. Every rank that updates a part of it must have the same.
  [[nodiscard]] std::string limits_text() const;
  [[nodiscard]] const Holders* holders() const { return piece ? piece->holders.get() : nullptr; }
};

/// Checks all that concerns this tensor alone. It shares a table of `known`, or adds one.
TensorEntry make_tensor_entry(const Device& device, const GroupDescription::Tensor& given,
                              const GroupEntry& group, StridesTable& strides,
                              std::vector<std::shared_ptr<const ArrayTable>>& known);

}  // namespace fusestep::detail
