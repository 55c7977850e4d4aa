// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"
#include "step/stepper.hpp"
#include "step/updater.hpp"

#include <fusestep/optimizer.hpp>

#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace fusestep::detail {

/// The parts behind an Optimizer.
struct Engine {
  explicit Engine(OptimizerState start) : state(std::move(start)) {}

  OptimizerState state;
  Updater updater{};
  /// What a graph reads beside OptimizerState::retired_tables.
  std::vector<std::pair<Updater, CallersCounts>> retired{};
  Stepper stepper{state, updater};
};

/// Collective. A failure changes nothing.
void add_groups(Engine& engine, std::string_view call, std::span<const Group> groups);

}  // namespace fusestep::detail
