// SPDX-License-Identifier: Apache-2.0
#include "state/tensor_entry.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <limits>
#include <utility>

namespace fusestep::detail {
namespace {

/// A real number serves both parts of a complex one.
ViewRecord for_both_parts(ViewRecord view, const Layout& layout) {
  if (layout.is_complex && !view.is_complex && view.rank + 1 == std::ssize(layout.extents)) {
    view.extents.at(view.rank) = 2;
    view.strides.at(view.rank++) = 0;
    view.is_complex = true;
  }
  return view;
}

std::shared_ptr<const CellViews> checked_cells(const Device& device, const TensorEntry& tensor,
                                               const TensorOptions& options, StridesTable& table) {
  CellViews cells{{options.lower_bound.impl_record(), options.upper_bound.impl_record(),
                   options.step_factor.impl_record()}};
  if (std::ranges::none_of(cells.views, &ViewRecord::given)) return nullptr;
  if (options.step_factor.impl_record().is_complex) {
    throw Error(tensor.context() + "the step_factor is complex, expected real numbers");
  }
  std::array<StridedNumbers, CellViews::roles.size()> arrays{};
  for (std::size_t k = 0; k < arrays.size(); ++k) {
    ViewRecord& view = cells.views.at(k);
    if (!view.given) continue;
    const std::string what = tensor.context() + "the " + CellViews::roles.at(k);
    view = for_both_parts(view, tensor.layout);
    if (const int parts = view.is_complex ? 1 : 0;
        view.rank - parts == 1 &&
        std::ssize(tensor.layout.extents) - (tensor.layout.is_complex ? 1 : 0) > 1) {
      throw Error(what + " has one axis, expected the shape " +
                  shape_text(tensor.layout.extents, tensor.layout.is_complex) +
                  "; for a profile along one axis, give the other axes a stride of 0, as "
                  "NumPy's broadcast_to does");
    }
    check_alike(device, view, tensor.layout, what);
    const bool is_mask = &view == &cells.views.back() && is_integer(view.type);
    if (!is_mask) check_companion_type(view, tensor.weight_type, what);
    cells.strides.at(k) = table.on_device(device, strides_of(view, tensor.layout));
    arrays.at(k) = {{view.data, view.type}, cells.strides.at(k)};
  }
  if (arrays[0].exists() && arrays[1].exists()) {
    cells.are_crossed = device.allocate_mailbox("FuseStep::Alarms::bounds", sizeof(std::int32_t));
  }
  const CellLimits limits{{arrays[0], arrays[1]},
                          arrays[2],
                          cells.views.back().is_logical,
                          reinterpret_cast<std::int32_t*>(cells.are_crossed.get())};
  cells.on_device = {device, "FuseStep::Tables::cell_limits", std::span(&limits, 1)};
  return std::make_shared<const CellViews>(std::move(cells));
}

void check_master(const TensorEntry& tensor, Master master) {
  if (tensor.weight_type == DataType::float16 &&
      (master == Master::remainder || master == Master::stochastic_rounding)) {
    throw Error(tensor.context() + "the weight has type fp16, expected bf16 with master set to " +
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
  if (tensor.layout.is_complex) {
    throw Error(tensor.context() + "it is complex, expected a real matrix" + for_rule);
  }
  if (tensor.piece && tensor.form().matrices != nullptr) {
    throw Error(tensor.context() + "it is a piece, expected a whole matrix" + for_rule);
  }
  if (tensor.form().has_lines && tensor.layout.size() > 0 && !tensor.is_row_major() &&
      tensor.layout.strides()[0] != 1) {
    throw Error(tensor.context() + "it has " + order_text(tensor.layout) +
                ", expected its first axis to be the slowest or the fastest" + for_rule);
  }
}

void find_matrices(TensorEntry& tensor, Matrices given, const GroupEntry& group) {
  const std::size_t axes = tensor.layout.extents.size();
  if (axes == 3 || (axes > 3 && given != Matrices::automatic)) tensor.matrices = given;
  const std::int64_t max_block_size =
      tensor.form().matrices->max_block_size(group.rule.impl_settings());
  tensor.grid = std::make_shared<const BlockGrid>(
      block_grid_of(tensor.layout, tensor.matrices, max_block_size));
  if (group.options.moments != Moments::full &&
      std::ranges::any_of(tensor.form().state, is_of_blocks, &StateArray::extent)) {
    throw Error(group.context() + "moments is narrow, expected full: the rule " +
                std::string(group.rule.name()) + " multiplies a matrix's moments by its bases");
  }
}

}  // namespace

PieceEntry checked_piece(const Layout& layout, const Piece& piece, const std::string& context) {
  const std::vector<std::int64_t>& global = piece.global_shape;
  std::vector<std::int64_t> local = layout.extents;
  if (layout.is_complex) local.pop_back();
  const std::string found = context + "the piece has shape " + to_text(local);
  if (local.empty() || global.size() != local.size()) {
    throw Error(found + ", expected a block of the global shape " + to_text(global));
  }
  PieceEntry entry{global, piece.offsets};
  if (piece.offsets.empty()) {
    if (!std::equal(local.begin() + 1, local.end(), global.begin() + 1)) {
      throw Error(found + ", expected rows of the global shape " + to_text(global) +
                  ", or offsets for all its axes");
    }
    entry.offsets.resize(local.size());
    entry.offsets[0] = piece.offset;
  } else if (piece.offset != 0 || piece.offsets.size() != local.size()) {
    throw Error(found + ", offset " + to_text(piece.offset) + " and offsets " +
                to_text(piece.offsets) + ", expected only offsets, one for each axis");
  }
  std::int64_t room = std::numeric_limits<std::int64_t>::max() / 32;
  for (std::size_t axis = 0; axis < local.size(); ++axis) {
    const std::int64_t offset = entry.offsets[axis];
    if (offset < 0 || global[axis] < local[axis] || offset > global[axis] - local[axis]) {
      throw Error(found + " at offsets " + to_text(entry.offsets) +
                  ", expected it within the global shape " + to_text(global));
    }
    room /= std::max<std::int64_t>(global[axis], 1);
  }
  if (room == 0) {
    throw Error(context + "the global shape is " + to_text(global) +
                ", expected a size that a file can hold");
  }
  if (layout.is_complex) {
    entry.global_shape.push_back(2);
    entry.offsets.push_back(0);
  }
  return entry;
}

bool TensorEntry::is_row_major() const {
  return layout.extents[0] <= 1 || layout.strides()[0] * layout.extents[0] == layout.size();
}

TensorShape TensorEntry::whole_shape() const {
  const std::vector<std::int64_t>& extents = whole_extents();
  TensorShape shape{.axes = static_cast<int>(extents.size()) - (layout.is_complex ? 1 : 0),
                    .is_complex = layout.is_complex};
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    (axis == 0 && shape.axes > 0 ? shape.rows : shape.columns) *= extents[axis];
    if (std::cmp_less(axis, shape.axes) && extents[axis] > 1) ++shape.long_axes;
  }
  return shape;
}

Layout TensorEntry::layout_of(Extent extent) const {
  if (extent == Extent::weight) return layout;
  if (is_of_blocks(extent)) return layout_of_blocks(*grid, extent);
  Layout whole{.extents = {}, .order = {0, 1, 2, 3, 4, 5, 6, 7}};
  if (extent == Extent::rows) whole.extents = {whole_extents().front()};
  if (extent == Extent::columns)
    whole.extents.assign(whole_extents().begin() + 1, whole_extents().end());
  return whole;
}

Range TensorEntry::part_of(Extent extent, Range weights) const {
  if (extent == Extent::weight) return weights;
  const std::int64_t size = layout_of(extent).size();
  if (!is_of_blocks(extent)) return {.end = size};
  const Range blocks = grid->blocks_of(weights);
  return {size / grid->blocks() * blocks.begin, size / grid->blocks() * blocks.end};
}

std::string TensorEntry::limits_text() const {
  std::string text;
  for (std::size_t k = 0; k < CellViews::roles.size() && cells; ++k) {
    if (cells->views.at(k).given) text.append(", with ").append(CellViews::roles.at(k));
  }
  return text;
}

TensorEntry make_tensor_entry(const Device& device, const GroupDescription::Tensor& given,
                              const GroupEntry& group, StridesTable& strides,
                              std::vector<std::shared_ptr<const ArrayTable>>& known) {
  const ViewRecord& weight = given.weight.impl_record();
  const ViewRecord& gradient = given.gradient.impl_record();
  TensorEntry tensor{.name = given.name,
                     .layout = {},
                     .piece = {},
                     .cells = {},
                     .weight_owner = ViewOwner(weight),
                     .gradient_owner = ViewOwner(gradient),
                     .weight_type = weight.type,
                     .gradient_type = gradient.given ? gradient.type : weight.type,
                     .gradient_is_bound = gradient.given,
                     .gradient_is_writable = gradient.writable,
                     .decays = given.options.use_weight_decay,
                     .uses_trust_ratio = given.options.use_trust_ratio};
  tensor.layout = check_weight(device, weight, tensor.context() + "the weight");
  if (gradient.given) {
    const std::string what = tensor.context() + "the gradient";
    check_alike(device, gradient, tensor.layout, what);
    check_distinct(gradient, tensor.layout, what);
    check_companion_type(gradient, weight.type, what);
  }
  check_master(tensor, group.options.master);
  if (given.options.piece) {
    tensor.piece = std::make_shared<const PieceEntry>(
        checked_piece(tensor.layout, *given.options.piece, tensor.context()));
  }
  ArrayTable table =
      make_array_table(group, weight.type, tensor.whole_shape(), given.callers_arrays);
  const auto same = std::ranges::find_if(known, [&](const auto& each) { return *each == table; });
  tensor.arrays =
      same != known.end() ? *same : known.emplace_back(std::make_shared<const ArrayTable>(table));
  if (given.options.matrices > Matrices::stack_last) {
    throw Error(tensor.context() + "matrices is " +
                std::to_string(static_cast<int>(given.options.matrices)) +
                ", expected automatic, stack, filter or stack_last");
  }
  if (tensor.form().matrices != nullptr || tensor.form().has_lines)
    check_matrix(tensor, group.rule.name());
  if (tensor.form().matrices != nullptr) find_matrices(tensor, given.options.matrices, group);
  tensor.cells = checked_cells(device, tensor, given.options, strides);
  return tensor;
}

}  // namespace fusestep::detail
