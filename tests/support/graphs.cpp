// SPDX-License-Identifier: Apache-2.0
#include "support/graphs.hpp"

#include "backend/runtime.hpp"

#include <utility>

namespace fusestep::test {

Graphs::Graphs(detail::Tuning tuning) : tuned_(with_stand_in(std::move(tuning))) {}

detail::Tuning Graphs::with_stand_in(detail::Tuning tuning) {
  if (detail::backend::has_device) return tuning;
  tuning.is_capturing = [this] { return is_capturing_; };
  return observed(tuning, [this](std::string_view, std::span<const std::byte>, Replay launch) {
    if (is_capturing_) launches_.push_back(std::move(launch));
    return !is_capturing_;
  });
}

Replay Graphs::capture(const std::function<void()>& action) {
  if (detail::backend::has_device) {
    return detail::backend::capture(Kokkos::DefaultExecutionSpace(), action);
  }
  is_capturing_ = true;
  action();
  is_capturing_ = false;
  return [launches = std::exchange(launches_, {})] {
    for (const Replay& launch : launches) launch();
  };
}

void change_things(Rig& rig, const Problem& problem, int call) {
  Random random(call);
  const GroupSpec& group = problem.groups[random.below(problem.groups.size())];
  rig.optimizer.set_learning_rate(group.name, random.uniform(0, 0.1));
  GroupOptions options = group.options;
  options.schedule.warmup_steps = call;
  options.upper_bound = 0.5;
  rig.optimizer.set_group_options(group.name, options);
  if (call == 2) rig.optimizer.set_rule(problem.groups[0].name, all_rules()[1]);
  if (call == 3) rig.optimizer.set_steps(1);
  if (call == 5) rig.optimizer.set_step_count(group.tensors[0].name, 100);
  if (problem.options.clip_norm) rig.optimizer.set_clip_norm(random.uniform(0.5, 2));
  if (problem.options.loss_scaling && call == 7) {  // the call before closed a window
    rig.optimizer.set_loss_scale(3);
  }
  if (call % 5 == 1) {
    rig.optimizer.set_next_step({.gradient_multiplier = 0.25, .last_in_window = true});
  }

  const std::string& name = group.tensors[0].name;
  Model::Tensor& tensor = rig.tensors.at(name);
  tensor.weight = Array(tensor.weight.type(), tensor.weight.read(), call % 3);
  tensor.gradient = Array(tensor.gradient.type(), tensor.gradient.read());
  tensor.has_gradient = true;
  rig.optimizer.rebind(name, tensor.weight.view(), tensor.gradient.view());

  Gradients gradients = random_gradients(random, problem, 8, 0.3);
  if (call == 4 && problem.options.clip_norm) gradients.begin()->second[0] = infinity;
  rig.load(gradients);
}

}  // namespace fusestep::test
