// SPDX-License-Identifier: Apache-2.0
#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace fusestep::test {

Reference::Reference(const Problem& problem) : options(problem.options) {
  for (const GroupSpec& spec : problem.groups) add_group(spec);
  if (options.loss_scaling) {
    report.loss_scale = options.loss_scaling->initial;
    overflows_left_ = options.loss_scaling->hysteresis;
  }
}

void Reference::add_group(const GroupSpec& spec) {
  groups.emplace(spec.name, spec);
  for (const TensorSpec& tensor_spec : spec.tensors) {
    const Values zeros(tensor_spec.weights.size());
    ReferenceTensor added{.spec = tensor_spec, .group = spec.name, .doubt = zeros};
    for (const State state : states_of(spec)) added.state[state] = zeros;
    added.state[State::master] = round_to(tensor_spec.type, tensor_spec.weights);
    if (spec.options.average) added.state[State::average] = added.state[State::master];
    tensors.push_back(added);
  }
}

ReferenceTensor& Reference::tensor(const std::string& name) {
  for (ReferenceTensor& candidate : tensors) {
    if (candidate.spec.name == name) return candidate;
  }
  throw std::invalid_argument("the reference has no tensor " + name);
}

void Reference::step(const Gradients& gradients, const Call& call) {
  for (ReferenceTensor& each : tensors) {
    const auto found = gradients.find(each.spec.name);
    if (found == gradients.end()) continue;
    Values sum = each.window_sum.value_or(Values(found->second.size()));
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += found->second[i];
    const bool narrow = options.accumulation.in_gradient_type;
    each.window_sum = narrow ? round_to(each.spec.gradient_type(), sum) : sum;
  }
  window_overflow_ |= call.overflow;
  report.outcome = Outcome::accumulating;
  report.applied = false;
  if (++report.window_calls == options.accumulation.calls || call.last_in_window) {
    close_window(call);
  }
}

void Reference::close_window(const Call& call) {
  if (report.window_calls == 0) return;
  double factor = call.gradient_multiplier / call.loss_scale.value_or(report.loss_scale);
  if (options.accumulation.mean) factor /= static_cast<double>(report.window_calls);

  report.gradient_norm = 0;
  report.non_finite_tensor.reset();
  if (options.clip_norm || options.loss_scaling || options.skip_non_finite || call.loss_scale) {
    Values norms;
    for (const ReferenceTensor& each : tensors) {
      norms.push_back(norm_of(each.window_sum.value_or(Values{})));
      if (!std::isfinite(norms.back()) && !report.non_finite_tensor) {
        report.non_finite_tensor = each.spec.name;
      }
    }
    report.gradient_norm = std::abs(factor) * norm_of(norms);
  }
  const double norm = report.gradient_norm = call.gradient_norm.value_or(report.gradient_norm);
  if (options.clip_norm) factor *= std::min(1.0, *options.clip_norm / (norm + options.clip_eps));

  const bool overflow = std::exchange(window_overflow_, false) || call.overflow ||
                        report.non_finite_tensor || !std::isfinite(norm);
  if (overflow || !call.veto) update_loss_scale(overflow);
  report.applied = !overflow && !call.veto;
  for (ReferenceTensor& each : tensors) {
    if (report.applied) update(each, factor);
    each.window_sum.reset();
  }
  report.outcome = report.applied ? Outcome::applied : Outcome::skipped;
  ++(report.applied ? report.steps : report.skips);
  report.window_calls = 0;
}

void Reference::update_loss_scale(bool overflow) {
  if (!options.loss_scaling || !options.loss_scaling->dynamic) return;
  const LossScaling& scaling = *options.loss_scaling;
  double& scale = report.loss_scale;
  if (overflow) {
    clean_steps_ = 0;
    if (--overflows_left_ <= 0) scale = std::max(scale * scaling.backoff, scaling.floor);
  } else if (++clean_steps_ == scaling.interval) {
    clean_steps_ = 0;
    overflows_left_ = scaling.hysteresis;
    if (std::isfinite(round_to(Type::fp32, scale * scaling.growth))) scale *= scaling.growth;
  }
}

void Reference::update(ReferenceTensor& tensor, double gradient_factor) {
  if (!tensor.window_sum) return;
  Values gradient = *tensor.window_sum;
  for (double& value : gradient) value *= gradient_factor;
  const GroupSpec& spec = group(tensor.group);
  ++tensor.steps;
  apply_rule(spec, schedule_factor(spec.options.schedule, report.steps), gradient, tensor);
  for (double& weight : tensor.state.at(State::master)) {
    weight = std::clamp(weight, spec.options.lower_bound, spec.options.upper_bound);
  }
  if (!spec.options.average) return;
  const auto n = static_cast<double>(tensor.steps);
  const double d =
      std::min(spec.options.average->decay, spec.options.average->warmup ? (1 + n) / (10 + n) : 1);
  Values& average = tensor.state.at(State::average);
  for (std::size_t i = 0; i < average.size(); ++i) {
    average[i] = d * average[i] + (1 - d) * tensor.state.at(State::master)[i];
  }
}

}  // namespace fusestep::test
