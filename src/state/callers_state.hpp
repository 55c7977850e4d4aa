// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"

#include <map>
#include <span>
#include <string>

// State in the caller's own memory, as PyTorch keeps it: the arrays whose Home is the caller, and
// the step count. Such a tensor is not updated until its state is bound. Everything here is local.

namespace fusestep::detail {

struct OptimizerState;

/// The caller keeps these alive. Each array has its ArrayRow's format, and the elements that this
/// rank owns, in the tensor's order. Without a count the tensor has no state, and its count is 0.
struct StateBinding {
  std::map<std::string, void*> arrays{};  ///< by name
  DeviceScalar count{};
};

struct CallersCounts {
  DeviceArray<DeviceScalar> of_tensors{};
  DeviceArray<GroupCount> of_groups{};
};

/// Takes a binding for every tensor. `groups` starts with those of the last call. Waits.
void bind_state(OptimizerState& state, std::span<const StateBinding> bindings,
                std::span<const GroupCount> groups);

/// Takes up the caller's edits of the counts.
void take_counts(const OptimizerState& state);
/// Writes the library's counts over the caller's.
void show_counts(const OptimizerState& state);
/// False if a count is negative, not a number, or the last that its type can reach by steps of 1.
/// A device's counts are not looked at, as that would wait.
bool counts_can_rise(const OptimizerState& state);

}  // namespace fusestep::detail
