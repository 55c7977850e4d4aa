// SPDX-License-Identifier: Apache-2.0
// Optimizer's steps and settings. optimizer_state.cpp has its state.

#include "rules/schedule.hpp"
#include "step/engine.hpp"

#include <fusestep/config.hpp>
#include <fusestep/optimizer.hpp>

#include <cstring>

namespace fusestep {

using detail::Engine;
using detail::GroupEntry;

const char* version() { return FUSESTEP_VERSION; }

Optimizer::Optimizer(const Execution& execution, const std::vector<Group>& groups,
                     const Options& options)
    : engine_(std::make_unique<Engine>(detail::Device(execution), nullptr, groups, options)) {}

#if FUSESTEP_HAS_MPI
Optimizer::Optimizer(const Execution& execution, const std::vector<Group>& groups,
                     const Options& options, const Sharding& sharding) {
  const detail::Device device(execution);
  engine_ = std::make_unique<Engine>(device, detail::connect(device, sharding), groups, options);
}
#endif

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Engine& Optimizer::impl_engine() const {
  if (!engine_) throw Error("the optimizer was moved from, expected a live one");
  return *engine_;
}

void Optimizer::step(const StepOptions& options) { impl_engine().step(options, true); }
void Optimizer::measure(const StepOptions& options) { impl_engine().measure(options); }
void Optimizer::apply(const ApplyOptions& options) { impl_engine().apply(options); }
void Optimizer::close_window(const StepOptions& options) { impl_engine().step(options, false); }
void Optimizer::set_next_step(const NextStepOptions& options) {
  impl_engine().set_next_step(options);
}
void Optimizer::zero_grad() { impl_engine().zero_grad(); }
Report Optimizer::report() const { return impl_engine().report(); }

void Optimizer::add_group(const Group& group) {
  impl_engine().add_groups("add_group", {&group, 1});
}

void Optimizer::set_has_gradient(std::string_view tensor, bool has_gradient) {
  impl_engine().set_has_gradient(tensor, has_gradient);
}

void Optimizer::rebind(std::string_view tensor, const AnyView& weight, const AnyView& gradient) {
  const Binding binding{.tensor = std::string(tensor), .weight = weight, .gradient = gradient};
  impl_engine().rebind({&binding, 1});
}

void Optimizer::rebind(const std::vector<Binding>& bindings) { impl_engine().rebind(bindings); }

namespace {

const GroupEntry& group_named(const Engine& engine, std::string_view name) {
  return engine.catalog().groups()[engine.catalog().find_group(name)];
}

}  // namespace

Rule Optimizer::rule(std::string_view group) const {
  return group_named(impl_engine(), group).rule;
}

void Optimizer::set_rule(std::string_view group, const Rule& rule) {
  impl_engine().change_group("set_rule", group, [&](GroupEntry& entry) { entry.rule = rule; });
}

GroupOptions Optimizer::group_options(std::string_view group) const {
  return group_named(impl_engine(), group).options;
}

void Optimizer::set_group_options(std::string_view group, const GroupOptions& options) {
  impl_engine().change_group("set_group_options", group,
                             [&](GroupEntry& entry) { entry.options = options; });
}

double Optimizer::scheduled_learning_rate(std::string_view group) const {
  const GroupEntry& entry = group_named(impl_engine(), group);
  double lr = 0;
  std::memcpy(&lr, &entry.rule.impl_settings().bytes[entry.kind().lr_offset], sizeof(lr));
  return lr * detail::schedule_factor(entry.options.schedule,
                                      impl_engine().read_control().counters.steps);
}

void Optimizer::set_learning_rate(std::string_view group, double lr) {
  impl_engine().change_group("set_learning_rate", group, [&](GroupEntry& entry) {
    std::memcpy(&entry.rule.impl_settings().bytes[entry.kind().lr_offset], &lr, sizeof(lr));
  });
}

void Optimizer::set_clip_norm(double clip_norm) { impl_engine().set_clip_norm(clip_norm); }

void Optimizer::set_loss_scale(double scale) {
  const Engine& engine = impl_engine();
  const auto check = [&] {
    engine.check_between_steps("set_loss_scale");
    detail::check_number("", "loss_scale", scale, detail::limits::scale);
    if (!engine.settings().scales_loss) {
      throw Error("set_loss_scale: this optimizer has no scale, expected one with loss_scaling");
    }
    if (engine.has_windows() && engine.read_control().counters.window_calls > 0) {
      throw Error(
          "set_loss_scale: an accumulation window is open, expected none: its sums hold the "
          "present scale");
    }
  };
  engine.agree("set_loss_scale", check, [&] { return "loss_scale is " + detail::to_text(scale); });
  store_on_device(engine.device(), &engine.tables().control.data()->counters.loss_scale, scale);
}

void Optimizer::copy_loss_scale(const AnyView& destination) const {
  const Engine& engine = impl_engine();
  const char* what = "copy_loss_scale: the destination";
  if (!destination.impl_record().given) throw Error(std::string(what) + " is missing");
  check_scalar(engine.device(), destination.impl_record(), false, what);
  check_writable(destination.impl_record(), what);
  launch_copy_loss_scale(engine.device(), engine.tables().control.data(),
                         detail::DeviceScalar::of(destination));
}

void Optimizer::set_steps(std::int64_t steps) {
  const Engine& engine = impl_engine();
  engine.agree(
      "set_steps", [&] { detail::check_number("", "steps", steps, detail::limits::count); },
      [&] { return "steps is " + detail::to_text(steps); });
  store_on_device(engine.device(), &engine.tables().control.data()->counters.steps, steps);
}

}  // namespace fusestep
