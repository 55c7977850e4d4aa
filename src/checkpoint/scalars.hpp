// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// An optimizer's state apart from its arrays, named as in the field lists of state/settings.hpp.
struct Scalars {
  NamedNumbers settings{};
  NamedNumbers counters{};
  NamedNumbers search{};
  std::vector<NamedNumbers> groups{};     ///< rule and options of each
  std::vector<Progress> progress{};       ///< of each tensor
  std::vector<std::uint8_t> in_window{};  ///< of each tensor
};

/// Scalars that were checked, with the memory that they need.
struct Restoration {
  Control control{};
  std::vector<GroupEntry> groups{};
  std::vector<Progress> progress{};
  std::vector<std::uint8_t> in_window{};
  std::vector<Buffer> new_windows{};
  std::vector<TensorRecord> records{};
};

/// Collective, as it folds an open window.
Scalars export_scalars(OptimizerState& state);
/// Throws if a scalar is out of range. Changes nothing. Numbers that are absent keep their values.
Restoration prepare_restoration(const OptimizerState& state, const Scalars& scalars);
/// Leaves the window's sums zero, for StateAccess to fill. Not collective.
void restore(OptimizerState& state, Restoration restoration);

}  // namespace fusestep::detail
