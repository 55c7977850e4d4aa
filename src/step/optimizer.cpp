// SPDX-License-Identifier: Apache-2.0
// Optimizer's steps and settings. optimizer_arrays.cpp has its state.

#include "kernels/kernels.hpp"
#include "rules/schedule.hpp"
#include "search/checks.hpp"
#include "search/search.hpp"
#include "state/changes.hpp"
#include "state/sharing.hpp"
#include "step/engine.hpp"

#include <fusestep/config.hpp>
#include <fusestep/optimizer.hpp>

#include <cstring>
#include <utility>

namespace fusestep {

using detail::Engine;
using detail::GroupEntry;
using detail::OptimizerState;

namespace {

std::unique_ptr<Engine> make_engine(const detail::Device& device,
                                    std::unique_ptr<detail::Exchange> exchange,
                                    const std::vector<Group>& groups, const Options& options) {
  auto engine =
      std::make_unique<Engine>(make_optimizer_state(device, std::move(exchange), options));
  add_groups(*engine, "Optimizer", groups);
  return engine;
}

const GroupEntry& group_named(const OptimizerState& state, std::string_view name) {
  return state.list.groups()[state.list.find_group(name)];
}

std::vector<std::size_t> indices_of(const OptimizerState& state,
                                    const std::vector<std::string>& tensors) {
  std::vector<std::size_t> indices;
  indices.reserve(tensors.size());
  for (const std::string& name : tensors) indices.push_back(state.list.find_tensor(name));
  return indices;
}

detail::Search& agree_on_search(const OptimizerState& state, std::string_view call) {
  const auto check = [&] {
    search_for(state, call);
    state.check_undamaged(call);
    state.exchange->check_is_sound(call);
    if (state.window.exists && state.read_control().counters.window_calls > 0)
      throw Error(std::string(call) + ": an accumulation window is open, expected none");
  };
  state.channel().agree(call, check, [] { return ""; });
  return *state.search;
}

}  // namespace

Optimizer::Optimizer(const Execution& execution, const std::vector<Group>& groups,
                     const Options& options)
    : engine_(make_engine(detail::Device(execution), std::make_unique<detail::Exchange>(), groups,
                          options)) {}

#if FUSESTEP_HAS_MPI
Optimizer::Optimizer(const Execution& execution, const std::vector<Group>& groups,
                     const Options& options, const Sharding& sharding)
    : Optimizer(execution, groups, options, detail::connection_of(sharding)) {}
#endif

Optimizer::Optimizer(const Execution& execution, const std::vector<Group>& groups,
                     const Options& options, const detail::Connection& connection) {
  const detail::Device device(execution);
  engine_ =
      make_engine(device, std::make_unique<detail::Exchange>(device, connection), groups, options);
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Engine& Optimizer::impl_engine() const {
  finish_adding(impl_unplanned_engine());
  return *engine_;
}

Engine& Optimizer::impl_unplanned_engine() const {
  if (!engine_) throw Error("the optimizer was moved from, expected a live one");
  return *engine_;
}

void Optimizer::step(const StepOptions& options) { impl_engine().stepper.step(options, true); }
void Optimizer::measure(const StepOptions& options) { impl_engine().stepper.measure(options); }
void Optimizer::apply(const ApplyOptions& options) { impl_engine().stepper.apply(options); }
void Optimizer::close_window(const StepOptions& options) {
  impl_engine().stepper.step(options, false);
}

void Optimizer::set_next_step(const NextStepOptions& options) {
  OptimizerState& state = impl_engine().state;
  detail::check_number("", "gradient_multiplier", options.gradient_multiplier, limits::finite);
  state.window.next = {.gradient_multiplier = options.gradient_multiplier,
                       .last_in_window = options.last_in_window ? 1 : 0};
  store_on_device(state.device, &state.tables.control.data()->next, state.window.next);
}

void Optimizer::gradients_ready(const std::vector<std::string>& tensors) {
  OptimizerState& state = impl_engine().state;
  state.check_between_steps("gradients_ready");
  report_gradients(state, indices_of(state, tensors));
}

void Optimizer::wait_for_weights(const std::vector<std::string>& tensors) {
  const OptimizerState& state = impl_engine().state;
  for (const std::size_t tensor : indices_of(state, tensors))
    detail::wait_for_weights(state, tensor);
}

void Optimizer::wait_for_weights() { detail::wait_for_weights(impl_engine().state); }

void Optimizer::zero_grad() {
  OptimizerState& state = impl_engine().state;
  state.check_between_steps("zero_grad");
  state.list.check_gradients_are_writable();
  zero_gradients(state);
}

void Optimizer::add_group(const Group& group) {
  add_groups(impl_unplanned_engine(), "add_group", {&group, 1});
}

void Optimizer::set_has_gradient(std::string_view tensor, bool has_gradient) {
  detail::set_has_gradient(impl_engine().state, tensor, has_gradient);
}

void Optimizer::rebind(std::string_view tensor, const AnyView& weight, const AnyView& gradient) {
  const Binding binding{.tensor = std::string(tensor), .weight = weight, .gradient = gradient};
  detail::rebind(impl_engine().state, {&binding, 1});
}

void Optimizer::rebind(const std::vector<Binding>& bindings) {
  detail::rebind(impl_engine().state, bindings);
}

Rule Optimizer::rule(std::string_view group) const {
  return group_named(impl_engine().state, group).rule;
}

void Optimizer::set_rule(std::string_view group, const Rule& rule) {
  change_group(impl_engine().state, "set_rule", group,
               [&](GroupEntry& entry) { entry.rule = rule; });
}

GroupOptions Optimizer::group_options(std::string_view group) const {
  return unflattened(group_named(impl_engine().state, group).options);
}

void Optimizer::set_group_options(std::string_view group, const GroupOptions& options) {
  OptimizerState& state = impl_engine().state;
  bool moves_bounds = false;
  change_group(state, "set_group_options", group, [&](GroupEntry& entry) {
    moves_bounds = options.lower_bound != entry.options.lower_bound ||
                   options.upper_bound != entry.options.upper_bound;
    entry.options = detail::flattened(options);
  });
  if (state.search && moves_bounds) state.search->change_objective();
}

double Optimizer::scheduled_learning_rate(std::string_view group) const {
  const OptimizerState& state = impl_engine().state;
  const GroupEntry& entry = group_named(state, group);
  if (state.search) entry.refuse_in_search("", "scheduled_learning_rate");
  double lr = 0;
  std::memcpy(&lr, &entry.rule.impl_settings().bytes[entry.kind().lr_offset], sizeof(lr));
  return lr * detail::schedule_factor(entry.options.schedule, state.read_control().counters.steps);
}

void Optimizer::set_learning_rate(std::string_view group, double lr) {
  change_group(impl_engine().state, "set_learning_rate", group, [&](GroupEntry& entry) {
    if (entry.search()) entry.refuse_in_search("", "set_learning_rate");
    std::memcpy(&entry.rule.impl_settings().bytes[entry.kind().lr_offset], &lr, sizeof(lr));
  });
}

void Optimizer::restore_best() {
  OptimizerState& state = impl_engine().state;
  detail::Search& search = agree_on_search(state, "restore_best");
  settle_jobs(state);
  state.list.use_views(detail::Use::writes_weights);
  if (search.restore_best(state)) share_weights(state);
  state.device.wait("FuseStep::Optimizer::restore_best");
}

void Optimizer::objective_changed() {
  agree_on_search(impl_engine().state, "objective_changed").change_objective();
}

void Optimizer::set_clip_norm(double clip_norm) {
  detail::set_clip_norm(impl_engine().state, clip_norm);
}
void Optimizer::set_loss_scale(double scale) { detail::set_loss_scale(impl_engine().state, scale); }
void Optimizer::set_steps(std::int64_t steps) { detail::set_steps(impl_engine().state, steps); }

void Optimizer::copy_loss_scale(const AnyView& destination) const {
  const OptimizerState& state = impl_engine().state;
  const char* what = "copy_loss_scale: the destination";
  if (!destination.impl_record().given) throw Error(std::string(what) + " is missing");
  check_scalar(state.device, destination.impl_record(), false, what);
  check_writable(destination.impl_record(), what);
  detail::ViewOwner(destination.impl_record()).use(true);
  launch_copy_loss_scale(state.device, state.tables.control.data(),
                         detail::DeviceScalar::of(destination));
}

}  // namespace fusestep
