// SPDX-License-Identifier: Apache-2.0
#include "search/search.hpp"
#include "step/engine.hpp"
#include "step/guards.hpp"

#include <fusestep/report.hpp>

namespace fusestep {
namespace detail {
namespace {

std::vector<TrustRatio> trust_ratios_of(const Engine& engine) {
  std::vector<TrustRatio> ratios;
  if (!engine.updater.has_trust_ratios()) return ratios;
  const OptimizerState& state = engine.state;
  const std::vector<Progress> progress = state.tables.progress.read(state.device);
  for (std::size_t index = 0; index < progress.size(); ++index) {
    const TensorEntry& tensor = state.list.tensors()[index];
    if (!tensor.form().has_trust_ratio) continue;
    const Trust& trust = progress[index].trust;
    ratios.push_back({tensor.name, trust.weight_norm, trust.update_norm, trust.ratio});
  }
  return ratios;
}

}  // namespace
}  // namespace detail

Report Optimizer::report() const {
  const detail::OptimizerState& state = impl_engine().state;
  state.check_replays();
  const detail::Control control = state.read_control();
  // A program that only replays its step has no other call that could tell it.
  if (state.tables.were_captured) raise_alarms(state);
  const detail::Counters& counters = control.counters;
  const detail::Call& call = control.call;
  const LossScaling& scaling = control.settings.loss_scaling;
  const bool is_open = call.outcome == Outcome::measured;
  Report report{.outcome = call.outcome,
                .applied = call.outcome == Outcome::applied,
                .steps = counters.steps,
                .skips = counters.skips,
                .window_calls = counters.window_calls,
                .gradient_norm = is_open ? call.measured_norm() : call.gradient_norm,
                .loss_scale = counters.loss_scale,
                .loss_scale_at_floor = control.settings.scales_loss && scaling.dynamic &&
                                       counters.loss_scale <= scaling.floor,
                .trust_ratios = detail::trust_ratios_of(impl_engine()),
                .tensor_norms = impl_engine().updater.read_norms(
                    state, {.end = std::ssize(state.list.tensors())})};
  if (call.gradient.non_finite_tensor != detail::SumPair::no_tensor) {
    report.non_finite_tensor = state.list.tensors()[call.gradient.non_finite_tensor].name;
  }
  if (state.search) state.search->describe(state, report);
  return report;
}

}  // namespace fusestep
