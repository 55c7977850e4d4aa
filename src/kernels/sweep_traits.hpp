// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/declaration.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {

/// What a pass over the weights declares, as constants that a GPU's code may use.
template <class Form, class Each, class Real>
struct SweepTraits {
  using Step = StepOf<Form, Real>;
  static constexpr bool reads_gradient = Each::pass.reads_gradient;
  static constexpr bool reads_weight = Each::pass.weight != Access::none;
  static constexpr bool writes_weight = Each::pass.weight == Access::write;
  static constexpr bool writes_state = Each::pass.state == Access::write;
  /// The arrays with an element for each weight that it loads.
  static constexpr int count = Each::pass.state == Access::none ? 0 : state_count<Form>;
  static constexpr int room = state_room<Form>;
  static constexpr unsigned row_arrays = arrays_over<Form, Extent::rows>;
  static constexpr unsigned line_arrays =
      Each::pass.state == Access::none ? 0 : row_arrays | arrays_over<Form, Extent::columns>;

  static constexpr Sum first_sum = Each::pass.sums[0];
  static constexpr Sum second_sum = Each::pass.sums[1];
  static constexpr int sums = second_sum != Sum::none ? 2 : first_sum != Sum::none ? 1 : 0;
  static constexpr bool sums_lines = Each::pass.sums_lines;

  static constexpr bool reads_matrix = extras_of<Each>.reads_matrix;
  static constexpr bool writes_matrix = extras_of<Each>.writes_matrix;
  static constexpr bool applies_limits = extras_of<Each>.applies_limits;
  static constexpr bool evaluates = extras_of<Each>.evaluates;
  static constexpr bool uses_workspace = reads_matrix || writes_matrix || sums_lines;
  static constexpr bool measures =
      requires(const Step step, FullCell<Real> cell) { Each::measure(step, cell); };
  static constexpr bool may_read_visible =
      requires(const Step step) { Each::reads_visible_weight(step); };

  /// Whether a CPU also has the loops for short chunks and for narrow formats. The other passes are
  /// too small a part of their step to be worth compiling them.
  static constexpr bool has_fast_loops = !uses_workspace && line_arrays == 0 && !evaluates;

  /// Adds a strip of terms to the partial sums.
  template <class PartialSum>
  KOKKOS_FORCEINLINE_FUNCTION static void add_terms(PartialSum* partial, const Real* first,
                                                    [[maybe_unused]] const Real* second, int n) {
    partial[0].template add<first_sum>(first, n);
    if constexpr (sums == 2) partial[1].template add<second_sum>(second, n);
  }
};

}  // namespace fusestep::detail
