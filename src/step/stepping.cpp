// SPDX-License-Identifier: Apache-2.0
// The stages of a step, in order: open, accumulate, exchange, measure, decide, update, share. For
// one process the same kernels are enqueued at every call, and the host learns nothing from them.

#include "backend/backend.hpp"
#include "step/engine.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <cmath>

namespace fusestep::detail {
namespace {

CallArguments arguments_of(const StepOptions& options, bool takes_gradients) {
  return {.loss_scale = DeviceScalar::of(options.loss_scale),
          .overflow = DeviceScalar::of(options.overflow),
          .gradient_multiplier = options.gradient_multiplier,
          .takes_gradients = takes_gradients ? 1 : 0,
          .last_in_window = options.last_in_window || !takes_gradients ? 1 : 0};
}

}  // namespace

void Engine::accept_step(const StepOptions& options) {
  check_between_steps("step");
  check_undamaged("step");
  check_number("", "gradient_multiplier", options.gradient_multiplier, limits::finite);
  check_scalar(device_, options.loss_scale.impl_record(), false, "loss_scale");
  check_scalar(device_, options.overflow.impl_record(), true, "overflow");
  if (options.loss_scale.impl_record().given && settings_.scales_loss) {
    throw Error("loss_scale is given to the step, expected none beside Options::loss_scaling");
  }
  device_.use(options.execution ? *options.execution : home_);
  // With accumulation, the host asks whether the window has closed. On SYCL, Kokkos may copy gemm's
  // arguments to the device, and wait before it uses that buffer again.
  const bool muon_waits =
      has_windows_ || (backend::kind == backend::Kind::sycl && !device_.is_host());
  if (muon_waits && tables_.has_matrices() && device_.is_capturing()) {
    throw Error(std::string("a graph is being captured, and cannot hold Muon's step ") +
                (has_windows_ ? "with accumulation" : "on SYCL") +
                ", which waits for the device; step outside the graph");
  }
}

void Engine::start_call(std::string_view call, const StepOptions& options, bool takes_gradients,
                        bool measures) {
  if (exchange_ && Device(options.execution.value_or(home_), device_.tuning()).is_capturing()) {
    throw Error(
        "a graph is being captured, and cannot hold a sharded step, which waits for the device and "
        "the other ranks; step outside the graph");
  }
  const bool collective = exchange_ && is_collective_call(options, takes_gradients);
  const auto check = [&] { accept_step(options); };
  if (collective) {
    agree(call, check, [&] {
      return describe_step(options, takes_gradients) + (measures ? "it measures\n" : "");
    });
  } else {
    check();
  }
  call_is_collective_ = collective;

  launch_open(device_, tables_.control.data(), arguments_of(options, takes_gradients));
  if (has_windows_) launch_accumulate(device_, tables_.whole(), tables_.whole_chunks());
  if (collective) {
    exchange_and_measure(measures);
  } else if (measures && !exchange_) {
    launch_measure(device_, tables_.owned(), tables_.owned_chunks(), false);
    launch_total(device_, tables_.owned(), tables_.owned_chunks(), false);
  }
}

void Engine::finish_call(const ApplyOptions& options) {
  launch_decide(device_, tables_.control.data(),
                {.gradient_norm = options.gradient_norm.value_or(0),
                 .replaces_norm = options.gradient_norm.has_value(),
                 .veto = options.veto,
                 .clips = !role_.clips_before_reduction});
  update();
}

void Engine::update() {
  tables_.prepare(device_);
  if (!exchange_) {
    tables_.update(device_, {.groups = catalog_.groups(), .skips_idle_matrices = has_windows_});
  } else if (call_is_collective_ && read_control().call.updates) {
    tables_.update(device_,
                   {.groups = catalog_.groups(),
                    .skips_idle_matrices = true,
                    .add_across_ranks = [&](std::span<Tally> norms) { exchange_->add(norms); }});
    share_weights();
  }
}

void Engine::step(const StepOptions& options, bool takes_gradients) {
  const bool measures = settings_.measures || options.loss_scale.impl_record().given;
  if (measures || has_windows_ || exchange_) {
    start_call("step", options, takes_gradients, measures);
    finish_call({});
  } else {
    accept_step(options);
    launch_open_and_decide(device_, tables_.control.data(), arguments_of(options, takes_gradients));
    update();
  }
}

void Engine::measure(const StepOptions& options) {
  start_call("measure", options, true, true);
  awaits_apply_ = true;
}

void Engine::apply(const ApplyOptions& options) {
  const auto check = [&] {
    if (!awaits_apply_) throw Error("apply was called by itself, expected measure before it");
    if (options.gradient_norm && *options.gradient_norm < 0) {
      throw Error("gradient_norm is " + to_text(*options.gradient_norm) + ", expected at least 0");
    }
  };
  ApplyOptions agreed = options;
  if (call_is_collective_) {
    agree("apply", check, [&] {
      return "gradient_norm is " +
             (options.gradient_norm ? to_text(std::abs(*options.gradient_norm)) : "not given");
    });
    std::uint8_t veto = options.veto ? 1 : 0;
    exchange_->merge_bits({&veto, 1});
    agreed.veto = veto != 0;
  } else {
    check();
  }
  awaits_apply_ = false;
  finish_call(agreed);
}

void Engine::set_next_step(const NextStepOptions& options) {
  check_number("", "gradient_multiplier", options.gradient_multiplier, limits::finite);
  store_on_device(device_, &tables_.control.data()->next,
                  NextStep{.gradient_multiplier = options.gradient_multiplier,
                           .last_in_window = options.last_in_window ? 1 : 0});
}

void Engine::zero_grad() const {
  check_between_steps("zero_grad");
  for (const TensorEntry& tensor : catalog_.tensors()) {
    if (!tensor.gradient_is_writable) {
      throw Error(tensor.context() +
                  "the gradient is const, expected one that zero_grad can write");
    }
  }
  launch_zero_gradients(device_, tables_.whole(), tables_.whole_chunks());
}

Report Engine::report() const {
  const auto [settings, counters, next, call] = read_control();
  const bool is_open = call.outcome == Outcome::measured;
  Report report{.outcome = call.outcome,
                .applied = call.outcome == Outcome::applied,
                .steps = counters.steps,
                .skips = counters.skips,
                .window_calls = counters.window_calls,
                .gradient_norm = is_open ? call.measured_norm() : call.gradient_norm,
                .loss_scale = counters.loss_scale,
                .loss_scale_at_floor = settings.scales_loss && settings.loss_scaling.dynamic &&
                                       counters.loss_scale <= settings.loss_scaling.floor};
  if (call.gradient.non_finite_tensor != Tally::no_tensor) {
    report.non_finite_tensor = catalog_.tensors()[call.gradient.non_finite_tensor].name;
  }

  std::vector<bool> has_ratios;
  for (const GroupEntry& group : catalog_.groups()) {
    has_ratios.push_back(group.kind().find_directions != nullptr);
  }
  if (std::find(has_ratios.begin(), has_ratios.end(), true) == has_ratios.end()) return report;
  const std::vector<Progress> progress = tables_.progress.read(device_);
  for (std::size_t index = 0; index < progress.size(); ++index) {
    const TensorEntry& tensor = catalog_.tensors()[index];
    if (!has_ratios[tensor.group]) continue;
    report.trust_ratios.push_back({.tensor = tensor.name,
                                   .weight_norm = progress[index].weight_norm,
                                   .update_norm = progress[index].update_norm,
                                   .ratio = progress[index].trust_ratio});
  }
  return report;
}

}  // namespace fusestep::detail
