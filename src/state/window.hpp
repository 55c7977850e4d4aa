// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "state/state_buffers.hpp"
#include "state/summands.hpp"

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

  // When sharded, the host mirrors these records of the device, so that a step need not read them.
  std::int64_t calls = 0;
  NextStep next{};
  std::vector<std::uint8_t> in_window{};  ///< as in Progress
  bool had_overflow_flag = false;         ///< an overflow flag was passed, set or not
};

/// Whether the next call of a sharded optimizer closes a window.
bool closes_window(const OptimizerState& state, bool takes_gradients, bool last_in_window);

/// Memory for the sums of these tensors, entered in their records.
Buffer allocate_window(const Device& device, const StateBuffers& buffers,
                       std::span<TensorRecord> records);

/// What the ranks have told each other with their sums.
struct Reduced {
  std::vector<std::uint8_t> present;  ///< by tensor: whether any rank has a gradient
  bool has_flag;                      ///< whether any rank set `flag`
};

/// Gives the owners the sum over all ranks, or completes what `gradients_ready` has started of it.
/// `has_own` tells the tensors that have a gradient here. Collective.
Reduced reduce_window(OptimizerState& state, const Summands& summands,
                      std::vector<std::uint8_t> has_own, bool flag);

/// Reduces an open window over the ranks into one total, which the owners hold and later calls add
/// to. Returns for each tensor whether the window has a gradient for it. Collective.
std::vector<std::uint8_t> fold_window(OptimizerState& state);

/// Leaves the window as `fold_window` would, but with sums of zero, for a load to fill.
/// `in_window` is empty if it is closed. The caller stores `progress` on the device.
void reopen_window(OptimizerState& state, const std::vector<std::uint8_t>& in_window,
                   std::span<Progress> progress);

}  // namespace fusestep::detail
