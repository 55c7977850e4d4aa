// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "kernels/tables.hpp"

#include <fusestep/optimizer.hpp>

#include <array>
#include <cstdint>
#include <span>

// State in the caller's own memory, as PyTorch keeps it. A tensor's `callers_arrays` has a bit for
// each State that the library is not to allocate, and one for its step count. Such a tensor must
// not be cut into shards, and is not updated until its state is bound. Everything here is local.

namespace fusestep::detail {

struct OptimizerState;

inline constexpr int kinds_of_state = static_cast<int>(State::average) + 1;
inline constexpr int step_count_bit = kinds_of_state;

/// The caller keeps these alive. Each array has the type of the tensor's arithmetic, and its shape
/// and element order. Without a count the tensor has no state, and its count is 0.
struct StateBinding {
  std::array<void*, kinds_of_state> arrays{};
  DeviceScalar count{};
};

struct CallersCounts {
  DeviceArray<DeviceScalar> of_tensors{};
  DeviceArray<GroupCount> of_groups{};
};

/// Returns the `wanted` bits that can be granted. The caller can hold only plain arrays in the
/// arithmetic's type, which rules out narrow moments and remainders.
std::uint8_t callers_arrays_of(const TensorRecord& record, std::uint8_t wanted);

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
