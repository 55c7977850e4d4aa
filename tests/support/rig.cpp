// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace fusestep::test {

Model::Model(const Problem& problem) {
  for (const GroupSpec& spec : problem.groups) add(spec);
}

Group Model::add(const GroupSpec& spec) {
  Group group(spec.name, spec.rule, spec.options);
  for (const TensorSpec& tensor : spec.tensors) {
    const Array weight(tensor.type, tensor.weights, tensor.offset, tensor.shape, tensor.spacing);
    const Array gradient(tensor.gradient_type(), Values(tensor.weights.size()), tensor.offset,
                         tensor.shape, tensor.gradient_spacing);
    group.add(tensor.name, weight.view(), gradient.view(), tensor.options);
    tensors.emplace(tensor.name,
                    Tensor{weight, gradient, states_of(spec), other_arrays_of(spec.rule, tensor)});
  }
  groups.push_back(group);
  return group;
}

Verdict Model::gradients_are(const Gradients& gradients) const {
  Verdict verdict;
  for (const auto& [name, values] : gradients) {
    verdict.require(same_bits(tensors.at(name).gradient.read(), values), name);
  }
  return verdict;
}

bool Model::guards_intact() const {
  return std::ranges::all_of(tensors, [](const auto& entry) {
    return entry.second.weight.guards_intact() && entry.second.gradient.guards_intact();
  });
}

Rig::Rig(const Problem& problem, const Execution& execution)
    : Model(problem), optimizer(execution, groups, problem.options) {}

void Rig::load(const Gradients& gradients) {
  for (auto& [name, tensor] : tensors) {
    const bool present = gradients.contains(name);
    tensor.gradient.write(present ? gradients.at(name)
                                  : Values(tensor.gradient.size(), not_a_number));
    if (present != tensor.has_gradient) optimizer.set_has_gradient(name, present);
    tensor.has_gradient = present;
  }
}

void Rig::step(const Gradients& gradients, const StepOptions& options) {
  load(gradients);
  optimizer.step(options);
}

Values Rig::weights(const std::string& tensor) const { return tensors.at(tensor).weight.read(); }

Values Rig::state(const std::string& tensor, State kind) const {
  const Array& weight = tensors.at(tensor).weight;
  const Array copy(state_type(weight.type()), Values(weight.size(), -77), 0, weight.shape());
  optimizer.read_state(tensor, kind, copy.view());
  return copy.read();
}

Values Rig::rule_state(const std::string& tensor, const std::string& array) const {
  const Tensor& held = tensors.at(tensor);
  OtherArray form{array, state_type(held.weight.type()), held.weight.shape()};
  const auto listed = std::ranges::find(held.other_arrays, array, &OtherArray::name);
  if (listed != held.other_arrays.end()) form = *listed;
  if (form.shape.empty()) {
    double number = -77;
    optimizer.read_rule_state(tensor, array, Kokkos::View<double, Kokkos::HostSpace>(&number));
    return {number};
  }
  const auto size = std::reduce(form.shape.begin(), form.shape.end(), 1L, std::multiplies{});
  const Array copy(form.type, Values(static_cast<std::size_t>(size), -77), 0, form.shape);
  optimizer.read_rule_state(tensor, array, copy.view());
  return copy.read();
}

Values Rig::first_moment(const std::string& tensor) const {
  return state(tensor, State::first_moment);
}

void Rig::write_state(const std::string& tensor, State kind, const Values& values) {
  const Array& weight = tensors.at(tensor).weight;
  optimizer.write_state(tensor, kind,
                        Array(state_type(weight.type()), values, 0, weight.shape()).view());
}

Readout Rig::readout() const {
  Readout all{{"steps", {static_cast<double>(optimizer.report().steps)}}};
  for (const auto& [name, tensor] : tensors) {
    all[name + " weights"] = weights(name);
    all[name + " steps"] = {static_cast<double>(optimizer.step_count(name))};
    for (const State kind : tensor.states) all[name + " " + name_of(kind)] = state(name, kind);
    for (const OtherArray& array : tensor.other_arrays)
      all[name + " " + array.name] = rule_state(name, array.name);
  }
  return all;
}

Readout Rig::readout_with_report() const {
  Readout all = readout();
  const Report report = optimizer.report();
  all["outcome"] = {static_cast<double>(report.outcome)};
  all["skips"] = {static_cast<double>(report.skips)};
  all["window calls"] = {static_cast<double>(report.window_calls)};
  all["gradient norm"] = {report.gradient_norm};
  all["loss scale"] = {report.loss_scale};
  for (const TrustRatio& trust : report.trust_ratios) {
    all[trust.tensor + " trust ratio"] = {trust.weight_norm, trust.update_norm, trust.ratio};
  }
  for (const TensorNorms& norms : report.tensor_norms) {
    all[norms.tensor + " norms"] = {norms.gradient, norms.weight, norms.update,
                                    static_cast<double>(norms.lost_elements)};
  }
  return all;
}

std::string name_of(State state) {
  switch (state) {
    case State::first_moment: return "first moment";
    case State::second_moment: return "second moment";
    case State::max_second_moment: return "largest second moment";
    case State::average: return "average";
    default: return "master";
  }
}

}  // namespace fusestep::test
