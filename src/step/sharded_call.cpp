// SPDX-License-Identifier: Apache-2.0
#include "step/sharded_call.hpp"

#include "device/region.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace fusestep::detail {
namespace {

std::string text_of_scalar(const Device& device, const ViewRecord& scalar) {
  double wide = 0;
  float narrow = 0;
  const bool is_wide = scalar.type == DataType::float64;
  device.download(is_wide ? static_cast<void*>(&wide) : &narrow, scalar.data, size_of(scalar.type));
  return to_text(is_wide ? wide : narrow);
}

/// The factor that clips this rank's gradient before the reduction, by Paddle's formula. Gradients
/// that are summed over ranks are taken to be divided by the number of ranks already.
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

/// Undoes a failed call's opening. That is possible only without a window, where the opening has
/// changed nothing but these records.
void undo_opening(OptimizerState& state, const NextStep& next) {
  if (state.window.exists) return;
  store_on_device(state.device, state.tables.control.data(),
                  state.tables.control.read(state.device, 1));
  state.window.calls = 0;
  state.window.next = next;
  state.window.had_overflow_flag = false;
}

}  // namespace

bool is_collective_call(const OptimizerState& state, const StepOptions& options,
                        bool takes_gradients) {
  return !takes_gradients || state.distribution().reduces_each_call ||
         closes_window(state, true, options.last_in_window);
}

std::string describe_step(const OptimizerState& state, const StepOptions& options,
                          bool takes_gradients) {
  // A call that adds to a window cannot be undone, so its scale is read before it.
  const ViewRecord& scale = options.loss_scale.impl_record();
  const std::string scale_text = !scale.given          ? "not given"
                                 : state.window.exists ? text_of_scalar(state.device, scale)
                                                       : "given";
  const bool closes = closes_window(state, takes_gradients, options.last_in_window);
  return "gradient_multiplier is " +
         to_text(options.gradient_multiplier * state.window.next.gradient_multiplier) +
         "\nloss_scale is " + scale_text + "\nthe number of calls in the window is " +
         to_text(state.window.calls + (takes_gradients ? 1 : 0)) + "\ntensor_norms is " +
         (options.tensor_norms ? "1" : "0") + "\nlast_in_window is " + (closes ? "1\n" : "0\n");
}

ShardedCall::ShardedCall(OptimizerState& state, CallArguments arguments, bool measures) {
  const Distribution& distribution = state.distribution();
  const bool takes_gradients = arguments.takes_gradients != 0;
  Window& window = state.window;
  closes_window_ = detail::closes_window(state, takes_gradients, arguments.last_in_window != 0);
  const bool reduces = closes_window_ || (takes_gradients && distribution.reduces_each_call);

  // Buckets that started early assume that this call takes gradients and reduces them. They read
  // the window as it was before the call, so they must end before the call adds to it.
  Overlap::Reports& reports = state.overlap.reports;
  if (reports.started > 0 && (takes_gradients != reduces)) reports.are_stale = true;
  if (reports.started == 0 && takes_gradients && !reduces) forget_reports(state);
  if (reports.started > 0 && reduces && window.exists && !distribution.reduces_each_call) {
    state.exchange->jobs().wait_for_all(state.device);
  }

  arguments.copy = state.tables.control.data() + 1;
  launch_open(state.device, state.tables.control.data(), arguments);
  has_own_ = window.in_window;
  if (!takes_gradients && !closes_window_) return;
  const NextStep next = std::exchange(window.next, {});
  window.calls += takes_gradients ? 1 : 0;
  window.had_overflow_flag = window.had_overflow_flag || arguments.overflow.address != nullptr;
  for (std::size_t tensor = 0; tensor < has_own_.size() && takes_gradients; ++tensor) {
    if (state.list.bindings()[tensor].has_gradient != 0) has_own_[tensor] = 1;
  }
  if (window.exists) {
    FUSESTEP_REGION("step::accumulate");
    // Sums that have left this rank's window must follow a change of the caller's scale too.
    if (arguments.loss_scale.address != nullptr &&
        (reports.started > 0 || !window.folded.empty()) && state.read_control().call.rescale != 1) {
      if (reports.started > 0 && !distribution.reduces_each_call) reports.are_stale = true;
      if (!window.folded.empty())
        launch_rescale_reduced(state.device, state.tables.owned(), state.tables.owned_chunks());
    }
    launch_accumulate(state.device, state.tables.whole(), state.tables.whole_chunks());
  }
  if (!reduces) return;
  try {
    const bool has_flag = reduce(state, takes_gradients);
    if (closes_window_) conclude(state, arguments, measures, has_flag);
  } catch (const Error&) {
    undo_opening(state, next);
    throw;
  }
}

bool ShardedCall::reduce(OptimizerState& state, bool takes_gradients) {
  FUSESTEP_REGION("step::reduce");
  const Distribution& distribution = state.distribution();
  Summands summands = present_summands(state, has_own_, takes_gradients);
  if (distribution.clips_before_reduction) {
    Contribution& own = summands.contribution;
    own.factor =
        own_clip_factor(state) / (distribution.averages_gradients ? distribution.ranks : 1);
    own.factors = std::make_shared<const std::vector<double>>(state.channel().gather(own.factor));
  }
  Reduced reduced = reduce_window(state, summands, has_own_, state.window.had_overflow_flag);
  present_ = std::move(reduced.present);
  if (!closes_window_) state.window.folded = present_;
  return reduced.has_flag;
}

void ShardedCall::conclude(OptimizerState& state, const CallArguments& arguments, bool measures,
                           bool has_flag) {
  FUSESTEP_REGION("step::measure");
  const Device& device = state.device;
  Control* on_device = state.tables.control.data();
  if (!present_.empty()) {
    device.store(state.tables.present_elsewhere.data(), present_.data(), std::ssize(present_));
  }
  if (measures) {
    launch_measure(device, state.tables.owned(), state.tables.owned_chunks(), false);
    launch_total(device, state.tables.owned(), state.tables.owned_chunks(), false);
  }
  control_ = state.read_control();
  if (measures) {
    state.channel().add({&control_.call.gradient, 1});
    store_on_device(device, &on_device->call.gradient, control_.call.gradient);
  }
  if (!has_flag && arguments.loss_scale.address == nullptr) return;

  const auto scale = std::bit_cast<std::int64_t>(control_.call.loss_scale);
  std::array<std::int64_t, 3> least{control_.counters.window_overflow ? 0 : 1, scale, ~scale};
  state.channel().minimum(least);
  if (least[1] != ~least[2]) {
    state.channel().agree(
        "step", [] {}, [&] { return "loss_scale is " + to_text(control_.call.loss_scale); });
  }
  control_.counters.window_overflow = least[0] == 0;
  store_on_device(device, &on_device->counters.window_overflow, control_.counters.window_overflow);
}

bool ShardedCall::updates(const ApplyOptions& options) const {
  Control control = control_;
  control.call.gradient_norm = options.gradient_norm.value_or(control.call.measured_norm());
  return closes_window_ && !control.has_overflow() && !options.veto;
}

void ShardedCall::finish(OptimizerState& state) const {
  Window& window = state.window;
  window.in_window = has_own_;
  if (!closes_window_) return;
  std::ranges::fill(window.in_window, 0);
  window.calls = 0;
  window.had_overflow_flag = false;
}

}  // namespace fusestep::detail
