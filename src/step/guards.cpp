// SPDX-License-Identifier: Apache-2.0
#include "step/guards.hpp"

#include "kernels/kernels.hpp"
#include "state/replicas.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <sstream>

namespace fusestep::detail {
namespace {

volatile Alarms& alarms_of(const OptimizerState& state) {
  return *reinterpret_cast<Alarms*>(state.alarms.get());
}

double tiny_gradient_of(const GroupEntry& group) {
  return group.kind().tiny_gradient(group.rule.impl_settings());
}

/// Of the groups that cannot take tiny gradients, the one that can take the smallest; or null.
const GroupEntry* watched_group(const OptimizerState& state) {
  const GroupEntry* found = nullptr;
  for (const GroupEntry& group : state.list.groups()) {
    const double tiny = tiny_gradient_of(group);
    if (tiny > 0 && (found == nullptr || tiny < tiny_gradient_of(*found))) found = &group;
  }
  return found;
}

void raise_crossed_bounds(const OptimizerState& state, const char* consequence) {
  for (const std::size_t index : state.list.with_cells()) {
    const TensorEntry& tensor = state.list.tensors()[index];
    auto* flag = reinterpret_cast<volatile std::int32_t*>(tensor.cells->are_crossed.get());
    if (flag == nullptr || *flag == 0) continue;
    *flag = 0;
    throw Error(tensor.context() +
                "a cell's lower_bound is above its upper_bound, expected lower_bound <= "
                "upper_bound in every cell that is not frozen" +
                consequence);
  }
}

}  // namespace

void raise_alarms(const OptimizerState& state) {
  volatile Alarms& alarms = alarms_of(state);
  if (const std::int32_t tensor = alarms.stalled_by; tensor != Alarms::none) {
    alarms.stalled_by = Alarms::none;
    throw Error(
        (tensor == SumPair::no_tensor
             ? "the gradients' norm or the loss scale was not usable"
             : state.list.tensors()[tensor].context() + "the gradient was infinite or NaN") +
        ", and the last " + to_text(most_futile_skips) +
        " steps were all skipped. The weights and the state are as they were before those "
        "steps; mend the gradient, and then step again");
  }
  if (alarms.has_tiny_gradients != 0) {
    alarms.has_tiny_gradients = 0;
    if (const GroupEntry* group = watched_group(state)) {
      std::ostringstream tiny;  // it is computed, so its last digits mean nothing
      tiny << tiny_gradient_of(*group);
      throw Error(group->context() + "all gradients of the first " +
                  to_text(std::int64_t{GradientWatch::steps}) + " steps were below " + tiny.str() +
                  ", so the default eps keeps the weights almost still; set eps well below the "
                  "size of your gradients, or scale the loss");
    }
  }
  raise_crossed_bounds(state,
                       ". An earlier step found this, and moved that cell to its upper_bound");
}

void forget_alarms(const OptimizerState& state) {
  alarms_of(state).stalled_by = Alarms::none;
  alarms_of(state).has_tiny_gradients = 0;
}

void check_inputs(OptimizerState& state) {
  if (state.inputs_are_checked) return;
  for (const TensorEntry& tensor : state.list.tensors()) {
    if (tensor.matrices != Matrices::automatic) continue;
    throw Error(tensor.context() + "it has the three axes " + to_text(tensor.layout.extents) +
                R"(, expected matrices to be "stack" if each index of the first has a matrix, or )"
                R"("filter" if it is one matrix, as in a convolution)");
  }
  if (state.device.is_capturing()) return;
  compare_replicas(state, "step");
  const auto has_both_bounds = [&](std::size_t tensor) {
    return state.list.tensors()[tensor].cells->are_crossed != nullptr;
  };
  state.channel().agree([&] {
    if (std::ranges::none_of(state.list.with_cells(), has_both_bounds)) return;
    launch_find_crossed_bounds(state.device, state.tables.owned(), state.tables.owned_chunks());
    state.device.wait("FuseStep::Optimizer::check_bounds");
    raise_crossed_bounds(state, "");
  });
  state.inputs_are_checked = true;
}

void watch_gradients(OptimizerState& state) {
  if (!state.watches_gradients || state.device.is_capturing()) return;
  const GroupEntry* group = watched_group(state);
  state.watches_gradients = group != nullptr && alarms_of(state).watch_has_ended == 0;
  if (!state.watches_gradients) return;

  const Device& device = state.device;
  Control* control = state.tables.control.data();
  launch_watch_gradients(device, state.tables.owned(), state.tables.owned_chunks(),
                         tiny_gradient_of(*group));
  if (state.distribution().ranks == 1) return launch_judge_gradients(device, control);

  GradientWatch watch = state.read_control().watch;
  std::array<std::int64_t, 2> negated{-watch.has_large, -watch.has_nonzero};
  state.channel().minimum(negated);
  watch.has_large = negated[0] != 0 ? 1 : 0;
  watch.has_nonzero = negated[1] != 0 ? 1 : 0;
  store_on_device(device, &control->watch, watch);
  launch_judge_gradients(device, control);
  device.wait("FuseStep::Optimizer::watch_gradients");  // so that all ranks see its end alike
}

}  // namespace fusestep::detail
