// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/declaration.hpp"
#include "../rules/schedule.hpp"
#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <new>

// The kernels of a rule that work on a tensor's numbers, rows or columns, and not on its weights.

namespace fusestep::detail {

/// Returns the group's settings, with this step's rate and this tensor's decay.
template <class Rule>
KOKKOS_FUNCTION Rule settings_for(const Tables& tables, const TensorRecord& tensor) {
  const GroupRecord& group = tables.groups[tensor.group];
  // The bytes hold a copy of a Rule. A GPU's memcpy would read them one at a time.
  Rule settings = *reinterpret_cast<const Rule*>(&group.settings);
  if (group.lr.address != nullptr) settings.lr = group.lr.value();
  settings.lr *= schedule_factor(group.options.schedule, tables.control->counters.steps - 1);
  if (!tensor.decays) settings.weight_decay = 0;
  return settings;
}

/// After the decision: moves a tensor's place in the window and its count. Returns whether it is
/// updated.
KOKKOS_FORCEINLINE_FUNCTION bool advance(const Tables& tables, std::int32_t tensor) {
  const Call& call = tables.control->call;
  const TensorRecord& record = tables.tensors[tensor];
  Progress& progress = tables.progress[tensor];
  progress.updates = call.updates && tables.has_gradient(tensor) && !record.awaits_state &&
                     tables.groups[record.group].has_valid_rate();
  progress.had_own_gradient = tables.has_own_gradient(tensor);
  progress.in_window = progress.had_own_gradient && !call.closes_window;
  if (!progress.updates) return false;

  if (++progress.steps == 1) progress.noise_key = 0;
  progress.starting = progress.following;
  progress.following = 0;
  return true;
}

/// Advances each tensor, and forms its Step.
template <class Rule, class Step>
struct PrepareKernel {
  static constexpr const char* label = "FuseStep::Optimizer::prepare";
  Tables tables;
  Range members;
  std::int64_t members_per_item;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const std::int64_t first = members.begin + item * members_per_item;
    const std::int64_t last = Kokkos::min(first + members_per_item, members.end);
    // Neighbouring tensors mostly share a group and a step count, and then a Step is copied.
    // Computing its powers would cost more than a small tensor's update.
    std::int32_t latest[2] = {-1, -1};  // the tensors without and with decay
    for (std::int64_t member = first; member < last; ++member) {
      const std::int32_t tensor = tables.members[member];
      if (!advance(tables, tensor)) continue;
      const TensorRecord& record = tables.tensors[tensor];
      const Progress& progress = tables.progress[tensor];
      std::int32_t& alike = record.decays ? latest[1] : latest[0];
      if (alike >= 0 && tables.tensors[alike].group == record.group &&
          tables.progress[alike].steps == progress.steps) {
        new (tables.step_of<Step>(tensor)) Step(*tables.step_of<Step>(alike));
      } else {
        new (tables.step_of<Step>(tensor)) Step(settings_for<Rule>(tables, record), progress.steps);
        alike = tensor;
      }
    }
  }
};

template <unsigned numbers>
KOKKOS_FORCEINLINE_FUNCTION void load_numbers(const TensorRecord& tensor, Whole& whole) {
  FUSESTEP_UNROLL_STATE
  for (int k = 0; k < max_state_arrays; ++k) {
    if (has_bit(numbers, k)) whole.state[k] = *static_cast<const double*>(tensor.arrays[k]);
  }
}

/// Forms each tensor's Step as for its latest update, and changes nothing else.
template <class Rule, class Form, class Step>
struct RecallStepKernel {
  static constexpr const char* label = "FuseStep::Optimizer::recall_step";
  static constexpr unsigned numbers = arrays_over<Form, Extent::number>;
  Tables tables;
  std::int64_t first_member;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const std::int32_t tensor = tables.members[first_member + item];
    const std::int64_t steps = tables.progress[tensor].steps;
    const TensorRecord& record = tables.tensors[tensor];
    if (record.awaits_state) return;
    Step* step = new (tables.step_of<Step>(tensor))
        Step(settings_for<Rule>(tables, record), steps > 0 ? steps : 1);
    Whole whole{};
    load_numbers<numbers>(record, whole);
    Form::Evaluate::recall(*step, whole);
  }
};

/// Gives a pass's `finish` the sums of one tensor, and the numbers among its state.
template <class Form, class Each, class Real>
struct FinishKernel {
  static constexpr const char* label = "FuseStep::Optimizer::finish_pass";
  static constexpr bool sums = has_sums(Each::pass);
  static constexpr unsigned numbers = arrays_over<Form, Extent::number>;
  static constexpr bool needs_shape = HasFinish<Each, StepOf<Form, Real>, Whole>;
  static constexpr bool has_trust_ratio = requires { Form::has_trust_ratio; };
  Tables tables;
  std::int64_t first_member;
  Span<SumPair> totals;

  KOKKOS_FUNCTION void operator()(std::int64_t item) const {
    const std::int32_t tensor = tables.members[first_member + item];
    if (!tables.progress[tensor].updates) return;
    const TensorRecord& record = tables.tensors[tensor];
    FullWhole whole{};
    if (sums) {
      whole.sums[0] = totals[item].first.value();
      whole.sums[1] = totals[item].second.value();
    }
    if (needs_shape) {
      whole.rows = static_cast<double>(tables.matrices[tensor].rows);
      whole.columns = static_cast<double>(tables.matrices[tensor].columns);
      if (whole.rows * whole.columns == 0) return;  // a mean would be NaN
    }
    whole.uses_trust_ratio = record.uses_trust_ratio;
    load_numbers<numbers>(record, whole);
    Each::finish(*tables.step_of<StepOf<Form, Real>>(tensor), whole);
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < max_state_arrays; ++k) {
      if (has_bit(numbers, k))
        *static_cast<double*>(record.arrays[k]) =
            kept_in_state(whole.state[k], has_bit(signed_arrays<Form>, k));
    }
    if (has_trust_ratio) tables.progress[tensor].trust = whole.trust;
  }
};

/// A pass over the rows or the columns of one tensor per item. Every rank does all of them.
template <class Form, class Each, class Real>
struct LineKernel {
  static constexpr const char* label = "FuseStep::Optimizer::lines";
  static constexpr bool is_over_rows = Each::pass.over == Extent::rows;
  static constexpr bool writes_state = Each::pass.state == Access::write;
  static constexpr unsigned own_arrays = arrays_over<Form, Each::pass.over>;
  static constexpr Sum first_sum = Each::pass.sums[0];
  static constexpr Sum second_sum = Each::pass.sums[1];
  Tables tables;
  std::int64_t first_member;
  Span<SumPair> totals;
  LineSums line_sums;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const std::int32_t tensor = tables.members[first_member + item];
    if (!tables.progress[tensor].updates) return;
    const MatrixRecord& matrix = tables.matrices[tensor];
    const std::int64_t count = is_over_rows ? matrix.rows : matrix.columns;
    const std::int64_t length = is_over_rows ? matrix.columns : matrix.rows;
    const std::int64_t first_sum_at = matrix.first_line_sum + (is_over_rows ? 0 : matrix.rows);
    const auto apply = [&](std::int64_t index) {
      const auto element = [&](int k) -> Real& {
        return Span<Real>{static_cast<Real*>(tables.tensors[tensor].arrays[k]), count}[index];
      };
      Line line{line_sums[first_sum_at + index].value(), static_cast<double>(length), {}, {}};
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < max_state_arrays; ++k) {
        if (has_bit(own_arrays, k)) line.state[k] = element(k);
      }
      Each::apply(*tables.step_of<const StepOf<Form, Real>>(tensor), line);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < max_state_arrays; ++k) {
        if (writes_state && has_bit(own_arrays, k))
          element(k) = kept_in_state(Real(line.state[k]), has_bit(signed_arrays<Form>, k));
      }
      return SumPair{summand(first_sum, line.terms[0]), summand(second_sum, line.terms[1])};
    };
    walk.add_up(length == 0 ? 0 : count, apply, [&](const SumPair& sums) { totals[item] = sums; });
  }

  KOKKOS_FORCEINLINE_FUNCTION static BinnedSum summand(Sum what, double term) {
    return what == Sum::none ? BinnedSum()
                             : BinnedSum(what == Sum::of_squares ? term * term : term);
  }
};

}  // namespace fusestep::detail
