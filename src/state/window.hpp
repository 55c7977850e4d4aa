// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "state/state_buffers.hpp"

#include <cstdint>
#include <span>
#include <vector>

// The accumulation window: the gradients of the calls since the latest update. Without
// accumulation it is the caller's gradients themselves.

namespace fusestep::detail {

struct OptimizerState;

struct Window {
  bool exists = false;  ///< there is memory for sums over calls
  /// Per tensor, after `fold_window`: the reduced gradient holds the start of the open window.
  std::vector<std::uint8_t> folded{};
};

/// Memory for the sums of these tensors, entered in their records.
Buffer allocate_window(const Device& device, const StateBuffers& buffers,
                       std::span<TensorRecord> records);

/// For a sharded call that closes the window: tells every rank which tensors have a gradient and
/// whether any rank saw an overflow. Returns the tensors that have a gradient here. Collective.
std::vector<std::uint8_t> share_presence(const OptimizerState& state, const Control& control);

/// Then gives the owners the sum over all ranks, each times its `factor`. Collective.
void reduce_window(OptimizerState& state, const std::vector<std::uint8_t>& has_own, double factor);

/// Makes an open window one total, held by the owners, from which the run then continues. Returns
/// for each tensor whether the window has a gradient for it. Collective.
std::vector<std::uint8_t> fold_window(OptimizerState& state);

/// Leaves the window as `fold_window` would, but with sums of zero, for a load to fill.
/// `in_window` is empty if it is closed. The caller stores `progress` on the device.
void reopen_window(OptimizerState& state, const std::vector<std::uint8_t>& in_window,
                   std::span<Progress> progress);

}  // namespace fusestep::detail
