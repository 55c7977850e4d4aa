// SPDX-License-Identifier: Apache-2.0
#include "state/changes.hpp"

#include "state/sharing.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep::detail {
namespace {

void upload_bindings(const OptimizerState& state, Range changed) {
  if (changed.empty()) return;
  const auto first = static_cast<std::size_t>(changed.begin);
  state.device.store(state.tables.bindings.data() + first, &state.list.bindings()[first],
                     changed.size() * std::int64_t{sizeof(BindingRecord)});
}

bool moves_weight(const Binding& binding) { return binding.weight.impl_record().given; }

/// Whether the host's copy of the bindings is sure to match the device's. It is not once a graph
/// has captured a change, as each replay repeats that change unseen by the host.
bool knows_device_bindings(OptimizerState& state) {
  state.bindings_were_captured = state.bindings_were_captured || state.device.is_capturing();
  return !state.bindings_were_captured;
}

void refuse_strides(const TensorList& list, std::span<const Binding> bindings) {
  for (const Binding& binding : bindings) {
    const TensorEntry& tensor = list.tensors()[list.find_tensor(binding.tensor)];
    for (const ViewRecord* view :
         {&binding.weight.impl_record(), &binding.gradient.impl_record()}) {
      if (!view->given || tensor.layout.is_ordered_as(view->strides)) continue;
      throw Error(tensor.context() +
                  "a graph holds a step for dense arrays alone, expected a dense array of the "
                  "tensor's shape, or strides bound before the capture");
    }
  }
}

}  // namespace

void set_has_gradient(OptimizerState& state, std::string_view tensor, bool has_gradient) {
  state.check_between_steps("set_has_gradient");
  upload_bindings(state,
                  state.list.set_has_gradient(tensor, has_gradient, knows_device_bindings(state)));
}

void rebind(OptimizerState& state, std::span<const Binding> bindings) {
  // During a swap, a weight's View may hold the only copy of its average.
  if (std::ranges::any_of(bindings, moves_weight))
    state.check_averages_are_out("rebind of a weight");
  rebind_moved(state, bindings);
}

void rebind_moved(OptimizerState& state, std::span<const Binding> bindings) {
  state.check_between_steps("rebind");
  if (state.tables.regular_step_was_captured) refuse_strides(state.list, bindings);
  if (std::ranges::any_of(bindings, moves_weight)) wait_for_own_weights(state);
  upload_bindings(state, state.list.rebind(state.device, bindings, knows_device_bindings(state)));
}

void move_home(OptimizerState& state, const Execution& execution) {
  if (execution.impl_instance() == state.home.impl_instance()) return;
  state.device.use(execution);
  state.home = execution;
}

void change_group(OptimizerState& state, std::string_view call, std::string_view name,
                  const std::function<void(GroupEntry&)>& change) {
  std::size_t index = 0;
  GroupEntry group{.name = {}, .rule = Adam{}, .options = {}};
  const auto check = [&] {
    index = state.list.find_group(name);
    group = state.list.groups()[index];
    change(group);
    group.check_change_from(state.list.groups()[index]);
  };
  state.channel().agree(call, check, [&] { return group.describe(); });
  const auto replace = [&](std::size_t place, const GroupEntry& changed) {
    state.given.note_change(place, state.list.groups()[place], changed);
    state.list.replace_group(place, changed);
    store_on_device(state.device, state.tables.groups.data() + place, changed.record());
  };
  replace(index, group);
  // The groups of a search share the settings of their rule.
  for (std::size_t place = 0; state.search && place < state.list.groups().size(); ++place) {
    GroupEntry other = state.list.groups()[place];
    other.rule = group.rule;
    replace(place, other);
  }
}

void bind_learning_rate(OptimizerState& state, std::string_view group, const AnyView& lr) {
  change_group(state, "bind_learning_rate", group, [&](GroupEntry& entry) {
    check_scalar(state.device, lr.impl_record(), false, "lr");
    entry.lr = DeviceScalar::of(lr);
  });
}

void set_clip_norm(OptimizerState& state, double clip_norm) {
  StepSettings changed = state.settings;
  changed.clip_norm = clip_norm;
  const auto check = [&] {
    check_fields("", step_settings_fields(), &changed);
    if (!state.settings.measures) {
      throw Error(
          "set_clip_norm: this optimizer does not measure its gradients, expected one built with "
          "clip_norm, loss_scaling or skip_non_finite");
    }
  };
  state.channel().agree("set_clip_norm", check,
                        [&] { return "clip_norm is " + to_text(clip_norm); });
  state.given.note_change(state.settings, changed);
  state.settings = changed;
  store_on_device(state.device, &state.tables.control.data()->settings.clip_norm, clip_norm);
}

void set_loss_scale(const OptimizerState& state, double scale) {
  const auto check = [&] {
    state.check_between_steps("set_loss_scale");
    check_number("", "loss_scale", scale, limits::normal_float);
    if (!state.settings.scales_loss) {
      throw Error("set_loss_scale: this optimizer has no scale, expected one with loss_scaling");
    }
    if (state.window.exists && state.read_control().counters.window_calls > 0) {
      throw Error(
          "set_loss_scale: an accumulation window is open, expected none: its sums hold the "
          "present scale");
    }
  };
  state.channel().agree("set_loss_scale", check, [&] { return "loss_scale is " + to_text(scale); });
  store_on_device(state.device, &state.tables.control.data()->counters.loss_scale, scale);
}

void set_steps(OptimizerState& state, std::int64_t steps) {
  state.channel().agree(
      "set_steps", [&] { check_number("", "steps", steps, limits::count); },
      [&] { return "steps is " + to_text(steps); });
  store_on_device(state.device, &state.tables.control.data()->counters.steps, steps);
  if (steps > 0) state.watches_gradients = false;
}

}  // namespace fusestep::detail
