// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "device/device.hpp"
#include "exchange/exchange.hpp"
#include "plan/lineage.hpp"
#include "state/callers_state.hpp"
#include "state/device_tables.hpp"
#include "state/given_settings.hpp"
#include "state/overlap.hpp"
#include "state/state_buffers.hpp"
#include "state/tensor_list.hpp"
#include "state/weight_copy.hpp"
#include "state/window.hpp"

#include <memory>
#include <string_view>
#include <vector>

namespace fusestep::detail {

class Search;

/// All that an optimizer keeps from one call to the next.
struct OptimizerState {
  Device device;
  Execution home;  ///< the instance on which a step runs unless it is given another
  StepSettings settings;
  TensorList list{};
  std::vector<StateBuffers> buffers{};
  Loads loads{};
  DeviceTables tables{};
  /// The tables from before an `add_group`, if a graph still has their addresses.
  std::vector<DeviceTables> retired_tables{};
  Buffer alarms{};  ///< holds the Alarms
  GivenSettings given{};
  std::shared_ptr<Lineage> lineage = std::make_shared<Lineage>();
  Window window{};
  CallersCounts callers_counts{};
  WeightCopy swapped_out{};  ///< the weights that could not trade places with their averages
  std::shared_ptr<Search> search{};  ///< if the rule has one
  Overlap overlap{};
  /// Declared after everything that its jobs use, so that the jobs end before that is destroyed.
  std::unique_ptr<Exchange> exchange;
  bool awaits_apply = false;
  /// A step has checked the caller's weights and limits since the last new group or load.
  bool inputs_are_checked = false;
  bool watches_gradients = true;  ///< see GradientWatch
  bool is_damaged = false;        ///< a load failed half-way
  bool averages_are_swapped_in = false;
  bool bindings_were_captured = false;

  [[nodiscard]] const Channel& channel() const { return exchange->channel(); }
  [[nodiscard]] const Distribution& distribution() const { return exchange->distribution(); }
  /// Whether the gradients of these tensors are summed over the ranks.
  [[nodiscard]] bool reduces(const StateBuffers& some) const {
    return some.replicated && distribution().reduces_gradients;
  }
  /// Whether each rank keeps its own sums of these tensors over the window's calls.
  [[nodiscard]] bool needs_window(const StateBuffers& some) const {
    return !(some.replicated && distribution().reduces_each_call);
  }
  /// Waits for the device.
  [[nodiscard]] Control read_control() const { return tables.control.read(device, 0); }

  /// Throws between `measure` and `apply`.
  void check_between_steps(std::string_view call) const;
  /// Throws if a graph was replayed on retired tables since the last check. Waits if there are any.
  void check_replays() const;
  void check_undamaged(std::string_view call) const;
  void check_averages_are_out(std::string_view call) const;
};

/// Makes a state that has no tensors yet. Collective.
OptimizerState make_optimizer_state(const Device& device, std::unique_ptr<Exchange> exchange,
                                    const Options& options);

}  // namespace fusestep::detail
