// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"
#include "step/stepper.hpp"
#include "step/updater.hpp"

#include <fusestep/optimizer.hpp>

#include <cstdint>
#include <memory>
#include <optional>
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
  /// The records of all tensors, while the tables and the Updater lack the newest.
  std::optional<std::vector<TensorRecord>> unplanned{};
  /// How many were taken. A snapshot knows its optimizer by this address.
  std::shared_ptr<std::int64_t> snapshots = std::make_shared<std::int64_t>(0);
  Stepper stepper{state, updater};
};

/// Collective. A failure changes nothing.
void add_groups(Engine& engine, std::string_view call, std::span<const Group> groups);
/// Brings the tables and the Updater up to date, if `add_groups` has left that for later.
void finish_adding(Engine& engine);

}  // namespace fusestep::detail
