// SPDX-License-Identifier: Apache-2.0
#include "step/stepper.hpp"

#include "device/region.hpp"
#include "kernels/kernels.hpp"
#include "search/checks.hpp"
#include "search/search.hpp"
#include "state/sharing.hpp"
#include "step/guards.hpp"

#include <fusestep/error.hpp>

#include <cmath>

namespace fusestep::detail {
namespace {

CallArguments arguments_of(const StepOptions& options, bool takes_gradients) {
  return {.loss_scale = DeviceScalar::of(options.loss_scale),
          .overflow = DeviceScalar::of(options.overflow),
          .gradient_multiplier = options.gradient_multiplier,
          .takes_gradients = takes_gradients ? 1 : 0,
          .last_in_window = options.last_in_window || !takes_gradients,
          .takes_tensor_norms = options.tensor_norms};
}

}  // namespace

void zero_gradients(OptimizerState& state) {
  if (state.overlap.reports.started > 0) state.overlap.reports.are_stale = true;
  state.list.use_views(Use::writes_gradients);
  launch_zero_gradients(state.device, state.tables.whole(), {.end = state.tables.whole_chunks()});
}

Stepper::Zeroing Stepper::zeroing_for(const StepOptions& options, bool is_whole_step) const {
  if (!options.zero_grad) return Zeroing::none;
  state_.list.check_gradients_are_writable();
  // Zero in a separate pass if other ranks or other tensors may still need a gradient. That
  // includes a graph, where a later rebind could make two tensors share one.
  if (state_.distribution().is_sharded || state_.device.is_capturing() ||
      !state_.list.can_zero_in_passing()) {
    return Zeroing::afterwards;
  }
  if (state_.window.exists) return is_whole_step ? Zeroing::in_accumulation : Zeroing::afterwards;
  return options.tensor_norms || state_.search ? Zeroing::afterwards : Zeroing::in_update;
}

void Stepper::accept(const StepOptions& options, bool is_whole_step) {
  state_.check_between_steps("step");
  state_.check_undamaged("step");
  state_.exchange->check_is_sound("step");
  state_.check_averages_are_out("step");
  check_number("", "gradient_multiplier", options.gradient_multiplier, limits::finite);
  check_scalar(state_.device, options.loss_scale.impl_record(), false, "loss_scale");
  check_scalar(state_.device, options.overflow.impl_record(), true, "overflow");
  if (options.loss_scale.impl_record().given && state_.settings.scales_loss) {
    throw Error("loss_scale is given to the step, expected none beside the option loss_scaling");
  }
  state_.device.use(options.execution ? *options.execution : state_.home);
  updater_.check_capture(state_);
  zeroing_ = zeroing_for(options, is_whole_step);
  if (options.tensor_norms) updater_.reserve_norms(state_);
  call_takes_norms_ = options.tensor_norms;
  ViewOwner(options.loss_scale.impl_record()).use(false);
  ViewOwner(options.overflow.impl_record()).use(false);
  state_.list.use_views(Use::steps);
  state_.given.close();
}

void Stepper::start_call(std::string_view call, const StepOptions& options, bool takes_gradients,
                         bool measures) {
  const bool is_sharded = state_.distribution().is_sharded;
  if (is_sharded &&
      Device(options.execution.value_or(state_.home), state_.device.tuning()).is_capturing()) {
    throw Error(
        "a graph is being captured, and cannot hold a sharded step, which waits for the device and "
        "the other ranks; step outside the graph");
  }
  const bool collective = is_sharded && is_collective_call(state_, options, takes_gradients);
  // An error on one rank would leave the others' calls out of step, so alarms wait for all.
  const bool is_guarded = collective || !is_sharded;
  const auto check = [&] {
    accept(options, call == "step");
    check_step_for_search(state_, options, takes_gradients, call == "step");
    if (is_guarded) raise_alarms(state_);
  };
  if (collective) {
    state_.channel().agree(call, check, [&] {
      return describe_step(state_, options, takes_gradients) + (measures ? "it measures\n" : "");
    });
  } else {
    check();
  }
  if (is_guarded) check_inputs(state_);
  call_is_collective_ = collective;

  CallArguments arguments = arguments_of(options, takes_gradients);
  if (is_sharded) sharded_.emplace(state_, arguments);
  launch_open(state_.device, state_.tables.control.data(), arguments);
  if (sharded_ && !sharded_->follow_opening()) return;
  if (state_.window.exists) {
    FUSESTEP_REGION("step::accumulate");
    if (sharded_) sharded_->rescale_reduced();
    Tables tables = state_.tables.whole();
    tables.zeroes_gradients = zeroing_ == Zeroing::in_accumulation ? 1 : 0;
    launch_accumulate(state_.device, tables, state_.tables.whole_chunks());
  }
  try {
    if (sharded_ && !sharded_->reduce()) return;
    if (measures) {
      FUSESTEP_REGION("step::measure");
      launch_measure(state_.device, state_.tables.owned(), state_.tables.owned_chunks(), false);
      launch_total(state_.device, state_.tables.owned(), state_.tables.owned_chunks(), false);
    }
    if (sharded_) sharded_->agree_on_findings(measures);
  } catch (const Error&) {
    if (sharded_) sharded_->undo_opening();
    throw;
  }
}

void Stepper::finish_call(const ApplyOptions& options) {
  const DecisionArguments decision{.gradient_norm = options.gradient_norm.value_or(0),
                                   .replaces_norm = options.gradient_norm.has_value(),
                                   .veto = options.veto,
                                   .clips = !state_.distribution().clips_before_reduction};
  {
    FUSESTEP_REGION("step::decide");
    launch_decide(state_.device, state_.tables.control.data(), decision);
  }
  // Only a sharded step learns the decision, since all ranks must skip the same transfers.
  update(!sharded_ || sharded_->finish(decision));
}

void Stepper::update(bool may_update) {
  update_and_share(may_update);
  if (zeroing_ == Zeroing::afterwards) {
    zero_gradients(state_);
  } else if (zeroing_ != Zeroing::none) {
    state_.list.use_views(Use::writes_gradients);
  }
}

void Stepper::update_and_share(bool may_update) {
  const Distribution& distribution = state_.distribution();
  {
    FUSESTEP_REGION("step::update");
    updater_.prepare(state_);
    if (may_update) watch_gradients(state_);
    if (state_.search) {
      const Call call = may_update ? state_.read_control().call : Call{};
      if (call.updates) state_.search->step(state_, call.unscale);
    } else if (may_update || (sharded_->closes_window() && call_takes_norms_)) {
      updater_.update(state_, {.takes_norms = call_takes_norms_,
                               .zeroes_gradients = zeroing_ == Zeroing::in_update});
    }
  }
  if (!may_update || !sharded_) return;
  if (distribution.overlaps) {
    start_sharing_weights(state_);
  } else {
    share_weights(state_);
  }
}

template <class Stages>
void Stepper::guard_exchange(const Stages& stages) {
  try {
    stages();
  } catch (const CommunicationError& error) {
    state_.exchange->jobs().fail(error.what());
    throw;
  }
}

void Stepper::step(const StepOptions& options, bool takes_gradients) {
  FUSESTEP_REGION("step");
  const bool measures = state_.settings.measures || options.loss_scale.impl_record().given;
  if (state_.search && state_.search->is_finished(state_)) {
    if (state_.overlap.reports.started > 0) state_.overlap.reports.are_stale = true;
    if (zeroing_for(options, true) != Zeroing::none) zero_gradients(state_);
  } else if (measures || state_.window.exists || state_.distribution().is_sharded ||
             state_.search) {
    guard_exchange([&] {
      start_call("step", options, takes_gradients, measures);
      if (state_.search && takes_gradients) state_.search->add_loss(options.loss.value_or(0));
      finish_call({});
    });
  } else {
    accept(options, true);
    raise_alarms(state_);
    check_inputs(state_);
    launch_open_and_decide(state_.device, state_.tables.control.data(),
                           arguments_of(options, takes_gradients));
    update(true);
  }
}

void Stepper::measure(const StepOptions& options) {
  FUSESTEP_REGION("step");
  guard_exchange([&] { start_call("measure", options, true, true); });
  state_.awaits_apply = true;
}

void Stepper::apply(const ApplyOptions& options) {
  FUSESTEP_REGION("step");
  guard_exchange([&] { finish_call(agree_on(options)); });
}

ApplyOptions Stepper::agree_on(const ApplyOptions& options) {
  const auto check = [&] {
    if (!state_.awaits_apply) throw Error("apply was called by itself, expected measure before it");
    if (options.gradient_norm && *options.gradient_norm < 0) {
      throw Error("gradient_norm is " + to_text(*options.gradient_norm) + ", expected at least 0");
    }
  };
  ApplyOptions agreed = options;
  // Without a `measure`, the other ranks may be waiting in another call.
  if (call_is_collective_ || !state_.awaits_apply) {
    state_.channel().agree("apply", check, [&] {
      return "gradient_norm is " +
             (options.gradient_norm ? to_text(std::abs(*options.gradient_norm)) : "not given");
    });
    std::uint8_t veto = options.veto ? 1 : 0;
    state_.channel().merge_bits({&veto, 1});
    agreed.veto = veto != 0;
  } else {
    check();
  }
  state_.awaits_apply = false;
  state_.list.use_views(Use::steps);
  return agreed;
}

}  // namespace fusestep::detail
