// SPDX-License-Identifier: Apache-2.0
#include "state/optimizer_state.hpp"

#include <fusestep/error.hpp>

#include <new>
#include <string>
#include <utility>

namespace fusestep::detail {

void OptimizerState::check_between_steps(std::string_view call) const {
  if (awaits_apply) throw Error(std::string(call) + " was called after measure, expected apply");
}

void OptimizerState::check_replays() const {
  for (const DeviceTables& retired : retired_tables) {
    if (retired.control.read(device, 0).call.outcome == Outcome::none) continue;
    retired.disarm(device);
    throw Error(
        "a graph was replayed that had been captured before the optimizer's tensors changed, so "
        "its steps did nothing; capture it again");
  }
}

void OptimizerState::check_undamaged(std::string_view call) const {
  if (is_damaged) {
    throw Error(std::string(call) +
                " is refused: a load failed half-way, so the state is mixed; load again first");
  }
}

void OptimizerState::check_averages_are_out(std::string_view call) const {
  if (averages_are_swapped_in) {
    throw Error(std::string(call) +
                " is refused while the averages are swapped in; call swap_averages again first");
  }
}

OptimizerState make_optimizer_state(const Device& device, std::unique_ptr<Exchange> exchange,
                                    const Options& options) {
  const StepSettings settings = step_settings_of(options);
  OptimizerState state{.device = device,
                       .home = device.execution(),
                       .settings = settings,
                       .loads = {.of_shards = exchange->first_loads()},
                       .window = {.exists = options.accumulation.calls > 1},
                       .exchange = std::move(exchange)};
  const auto prepare = [&] {
    check_step_settings(settings);
    if (state.distribution().clips_before_reduction && !options.clip_norm) {
      throw Error("sharding: clip_before_reduction is set, expected clip_norm with it");
    }
    state.alarms = device.allocate_mailbox("FuseStep::Alarms::step", sizeof(Alarms));
    state.given.add_options(settings);
    Control control{.settings = settings,
                    .watch = {.steps_left = GradientWatch::steps},
                    .alarms = new (state.alarms.get()) Alarms};
    if (settings.scales_loss) control.counters.loss_scale = settings.loss_scaling.initial;
    control.counters.overflows_left = settings.loss_scaling.hysteresis;
    state.tables = DeviceTables(device, {.control = control});
  };
  state.channel().agree("Optimizer", prepare, [&] {
    return describe_fields("option ", step_settings_fields(), &settings);
  });
  return state;
}

}  // namespace fusestep::detail
