// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../linalg/blocks.hpp"

#include "../formats/numbers.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

// What a pass declares. Beyond the public Pass, one of a built-in rule may have:
//
// - `extras`, below.
// - `measure(step, cell)`, which sets the terms from the state as it has been stored. Its `apply`
//   then only advances the state, and does not see the weight.
// - `reads_visible_weight(step)`, which asks for FullCell::visible_weight.
// - the base class MatrixPass.

namespace fusestep::detail {

struct Extras {
  bool reads_matrix = false;  ///< the tensor's matrix in the workspace
  bool writes_matrix = false;
  /// The pass itself obeys the bounds and step factors, which otherwise apply to its new weight.
  bool applies_limits = false;
  /// It is no part of an update, but gives the weights for `swap_averages`. Its `recall(step,
  /// whole)` first sees the numbers among the state.
  bool evaluates = false;
};

template <class Real>
struct FullCell : Cell<Real> {
  Real visible_weight;  ///< the caller's 16-bit weight if the pass asks for it, or else `weight`
  Real matrix;          ///< its element in the workspace
  Real step_factor, lower_bound, upper_bound;  ///< with Extras::applies_limits

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool is_frozen() const { return step_factor == 0; }
  /// NaN passes through.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real bounded(Real value) const {
    const Real raised = value < lower_bound ? lower_bound : value;
    return raised > upper_bound ? upper_bound : raised;
  }
  /// Where the limits let the weight go, after a pass has moved it from `before`.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real limited(Real before) const {
    const Real scaled = before + step_factor * change_between(before, this->weight);
    const Real allowed = bounded(step_factor == 1 ? this->weight : scaled);
    return is_frozen() ? before : allowed;
  }
};

/// What the report shows of a tensor whose form has `has_trust_ratio`.
struct Trust {
  double weight_norm = 0;
  double update_norm = 0;
  double ratio = 1;
};

/// A `finish` that asks for this does not get the rows and columns, whose table takes memory.
struct FullWhole : Whole {
  bool uses_trust_ratio;
  Trust trust;
};

inline constexpr std::size_t matrix_constants_bytes = 4096;

/// What the host knows of a tensor in a MatrixBatch.
struct MatrixMember {
  bool updates;
  std::int64_t steps;
  void* const* arrays;  ///< the addresses of its state, in the order of their declaration
  const void* step;     ///< its Step, on the device
};

/// Tensors of one group and shape, or this rank's part of a single one.
struct MatrixBatch {
  BlockGrid grid{};  ///< of all those tensors
  Range blocks{};    ///< that this rank holds
  std::int64_t blocks_per_tensor = 0;
  std::int64_t tensor_room = 0;  ///< the distance between tensors in the grid
  /// What the sweeps see as `Cell::matrix`, from the grid's `first_element` on.
  void* values = nullptr;
  std::int64_t first_element = 0;
  BlockScratch scratch{};
  void* constants = nullptr;  ///< `matrix_constants_bytes` on the device
  const void* settings = nullptr;
  const void* settings_on_device = nullptr;  ///< a graph follows these
  std::span<const MatrixMember> members{};   ///< only for a pass that `waits_for_device`
};

/// A pass that derives from this has `on_matrices<Real>(device, rule, batch)`, which runs on the
/// host and changes the batch's values. For one block it has `scratch_bytes<Real>(rows, columns)`,
/// and `cost(short_side, long_side)` in operations. It may also replace these members.
struct MatrixPass {
  static constexpr bool waits_for_device = false;
  static std::int64_t max_block_size(const auto& /*rule*/) { return INT64_MAX / 2; }
};

template <class Each>
concept IsMatrixPass = std::is_base_of_v<MatrixPass, Each>;

template <class Each>
concept DeclaresPass = std::is_same_v<decltype(Each::pass), const Pass>;

template <class Each>
inline constexpr Pass pass_of{
    .reads_gradient = false, .weight = Access::none, .state = Access::none};
template <DeclaresPass Each>
inline constexpr Pass pass_of<Each> = Each::pass;

template <class Each>
inline constexpr Extras extras_of{};
template <class Each>
  requires std::is_same_v<decltype(Each::extras), const Extras>
inline constexpr Extras extras_of<Each> = Each::extras;

constexpr bool has_sums(const Pass& pass) {
  return pass.sums[0] != Sum::none || pass.sums[1] != Sum::none;
}
constexpr bool needs_finish(const Pass& pass) {
  return has_sums(pass) || pass.over == Extent::number;
}
constexpr bool is_line(Extent extent) {
  return extent == Extent::rows || extent == Extent::columns;
}

constexpr bool is_of_blocks(Extent extent) { return extent >= Extent::impl_blocks; }

template <class All>
constexpr bool sums_lines_in_time(const All& passes) {
  for (const Pass& pass : passes) {
    if (is_line(pass.over)) return false;
    if (pass.sums_lines) return true;
  }
  return true;
}

template <class Each, class Step, class Real>
concept HasApply =
    IsMatrixPass<Each> || (pass_of<Each>.over == Extent::number) ||
    requires(const Step step,
             std::conditional_t<is_line(pass_of<Each>.over), Line, FullCell<Real>> part) {
      Each::apply(step, part);
    };

template <class Each, class Step, class Tensor = FullWhole>
concept HasFinish = requires(Step step, Tensor tensor) { Each::finish(step, tensor); };

}  // namespace fusestep::detail
