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

ShardedCall::ShardedCall(OptimizerState& state, CallArguments& arguments)
    : state_(state),
      takes_gradients_(arguments.takes_gradients != 0),
      has_scale_(arguments.loss_scale.address != nullptr),
      has_flag_(arguments.overflow.address != nullptr),
      closes_window_(detail::closes_window(state, takes_gradients_, arguments.last_in_window != 0)),
      reduces_(closes_window_ || (takes_gradients_ && state.distribution().reduces_each_call)),
      has_own_(state.window.in_window) {
  arguments.copy = state.tables.control.data() + 1;
  // Buckets that started early assume that this call takes gradients and reduces them. They read
  // the window as it was before the call, so they must end before the call adds to it.
  Overlap::Reports& reports = state.overlap.reports;
  if (reports.started > 0 && (takes_gradients_ != reduces_)) reports.are_stale = true;
  if (reports.started == 0 && takes_gradients_ && !reduces_) forget_reports(state);
  if (reports.started > 0 && reduces_ && state.window.exists &&
      !state.distribution().reduces_each_call) {
    state.exchange->jobs().wait_for_all(state.device);
  }
}

bool ShardedCall::follow_opening() {
  if (!takes_gradients_ && !closes_window_) return false;
  Window& window = state_.window;
  next_ = std::exchange(window.next, {});
  window.calls += takes_gradients_ ? 1 : 0;
  window.had_overflow_flag = window.had_overflow_flag || has_flag_;
  for (std::size_t tensor = 0; tensor < has_own_.size() && takes_gradients_; ++tensor) {
    if (state_.list.bindings()[tensor].has_gradient != 0) has_own_[tensor] = 1;
  }
  return true;
}

void ShardedCall::rescale_reduced() {
  Overlap::Reports& reports = state_.overlap.reports;
  const bool is_folded = !state_.window.folded.empty();
  if (!has_scale_ || (reports.started == 0 && !is_folded) ||
      state_.read_control().call.rescale == 1)
    return;
  if (reports.started > 0 && !state_.distribution().reduces_each_call) reports.are_stale = true;
  if (is_folded)
    launch_rescale_reduced(state_.device, state_.tables.owned(), state_.tables.owned_chunks());
}

bool ShardedCall::reduce() {
  if (!reduces_) return false;
  FUSESTEP_REGION("step::reduce");
  const Distribution& distribution = state_.distribution();
  Summands summands = present_summands(state_, has_own_, takes_gradients_);
  if (distribution.clips_before_reduction) {
    Contribution& own = summands.contribution;
    own.factor =
        own_clip_factor(state_) / (distribution.averages_gradients ? distribution.ranks : 1);
    own.factors = std::make_shared<const std::vector<double>>(state_.channel().gather(own.factor));
  }
  const auto [present, has_flag] =
      reduce_window(state_, summands, has_own_, state_.window.had_overflow_flag);
  has_flag_ = has_flag;
  if (!closes_window_) {
    state_.window.folded = present;
  } else if (!present.empty()) {
    state_.device.store(state_.tables.present_elsewhere.data(), present.data(),
                        std::ssize(present));
  }
  return closes_window_;
}

void ShardedCall::agree_on_findings(bool measures) {
  FUSESTEP_REGION("step::measure");
  Control* on_device = state_.tables.control.data();
  control_ = state_.read_control();
  if (measures) {
    state_.channel().add({&control_.call.gradient, 1});
    store_on_device(state_.device, &on_device->call.gradient, control_.call.gradient);
  }
  if (!has_flag_ && !has_scale_) return;

  bool& overflow = control_.counters.window_overflow;
  const auto scale = std::bit_cast<std::int64_t>(control_.call.loss_scale);
  std::array<std::int64_t, 3> least{overflow ? 0 : 1, scale, ~scale};
  state_.channel().minimum(least);
  if (least[1] != ~least[2]) {
    state_.channel().agree(
        "step", [] {}, [&] { return "loss_scale is " + to_text(control_.call.loss_scale); });
  }
  overflow = least[0] == 0;
  store_on_device(state_.device, &on_device->counters.window_overflow, overflow);
}

void ShardedCall::undo_opening() const {
  if (state_.window.exists) return;
  store_on_device(state_.device, state_.tables.control.data(),
                  state_.tables.control.read(state_.device, 1));
  state_.window.calls = 0;
  state_.window.next = next_;
  state_.window.had_overflow_flag = false;
}

bool ShardedCall::finish(const DecisionArguments& decision) {
  Window& window = state_.window;
  window.in_window = has_own_;
  if (!closes_window_) return false;
  std::ranges::fill(window.in_window, 0);
  window.calls = 0;
  window.had_overflow_flag = false;
  control_.decide(decision);
  return control_.call.updates;
}

}  // namespace fusestep::detail
