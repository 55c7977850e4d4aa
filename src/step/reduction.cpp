// SPDX-License-Identifier: Apache-2.0
#include "step/reduction.hpp"

#include "device/region.hpp"
#include "kernels/kernels.hpp"

#include <cmath>

namespace fusestep::detail {
namespace {

std::string text_of_scalar(const Device& device, const ViewRecord& scalar) {
  if (!scalar.given) return "not given";
  double wide = 0;
  float narrow = 0;
  const bool is_wide = scalar.type == DataType::float64;
  device.download(is_wide ? static_cast<void*>(&wide) : &narrow, scalar.data, size_of(scalar.type));
  return to_text(is_wide ? wide : narrow);
}

/// Paddle's formula. Gradients that are summed count as already divided by the number of ranks.
double own_clip_factor(const OptimizerState& state) {
  launch_measure(state.device, state.tables.whole(), state.tables.whole_chunks(), true);
  launch_total(state.device, state.tables.whole(), state.tables.whole_chunks(), true);
  const Call call = state.read_control().call;
  const double scaled_norm =
      std::sqrt(call.gradient.first.value()) *
      (state.distribution().averages_gradients ? 1 : state.distribution().ranks);
  const double factor =
      state.settings.clip_norm / std::abs(call.unscale) / (scaled_norm + state.settings.clip_eps);
  return std::isfinite(scaled_norm) && factor < 1 ? factor : 1;
}

}  // namespace

bool is_collective_call(const OptimizerState& state, const StepOptions& options,
                        bool takes_gradients) {
  if (!takes_gradients || options.last_in_window || !state.window.exists) return true;
  const Control control = state.read_control();
  return control.next.last_in_window != 0 ||
         control.counters.window_calls + 1 >= state.settings.accumulation.calls;
}

std::string describe_step(const OptimizerState& state, const StepOptions& options,
                          bool takes_gradients) {
  const Control control = state.read_control();
  return "gradient_multiplier is " +
         to_text(options.gradient_multiplier * control.next.gradient_multiplier) +
         "\nloss_scale is " + text_of_scalar(state.device, options.loss_scale.impl_record()) +
         "\nthe number of calls in the window is " +
         to_text(control.counters.window_calls + (takes_gradients ? 1 : 0)) + "\ntensor_norms is " +
         (options.tensor_norms ? "1\n" : "0\n");
}

bool reduce_gradients(OptimizerState& state) {
  FUSESTEP_REGION("step::reduce");
  const Control opened = state.read_control();
  if (!opened.call.closes_window) return false;
  const std::vector<std::uint8_t> has_own = share_presence(state, opened);
  reduce_window(state, has_own,
                state.distribution().clips_before_reduction ? own_clip_factor(state) : 1);
  return true;
}

void measure_gradients(const OptimizerState& state) {
  FUSESTEP_REGION("step::measure");
  launch_measure(state.device, state.tables.owned(), state.tables.owned_chunks(), false);
  launch_total(state.device, state.tables.owned(), state.tables.owned_chunks(), false);
  if (!state.distribution().is_sharded) return;
  SquareSums total = state.read_control().call.gradient;
  state.channel().add({&total, 1});
  store_on_device(state.device, &state.tables.control.data()->call.gradient, total);
}

}  // namespace fusestep::detail
