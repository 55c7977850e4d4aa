// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../plan/matrix.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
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

inline constexpr std::size_t matrix_scratch_bytes = 4096;

/// Matrices of one group and shape, `shape.matrix_room()` apart at the start of the workspace. That
/// has `shape.workspace()` elements for each.
template <class Rule, class Real>
struct MatrixBatch {
  const Rule& rule;
  const Rule* rule_on_device;  ///< a graph follows this one
  MatrixShape shape;
  std::int64_t count;
  Real* workspace;
  void* scratch;  ///< `matrix_scratch_bytes` on the device
};

/// A pass that derives from this has only `on_matrices(device, batch)`. That runs on the host, and
/// returns where in the workspace it has left the matrices.
struct MatrixPass {};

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
