// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/kernels.hpp"
#include "state/optimizer_state.hpp"

#include <fusestep/options.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace fusestep::detail {

/// Whether a sharded call with these options involves the other ranks.
bool is_collective_call(const OptimizerState& state, const StepOptions& options,
                        bool takes_gradients);
/// What the ranks must then agree on.
std::string describe_step(const OptimizerState& state, const StepOptions& options,
                          bool takes_gradients);

/// A sharded call up to its decision. The host must know that, and reads the device once for it.
class ShardedCall {
 public:
  ShardedCall() = default;
  /// Opens the call, and brings the gradients of all ranks together if it is to.
  ShardedCall(OptimizerState& state, CallArguments arguments, bool measures);

  [[nodiscard]] bool closes_window() const { return closes_window_; }
  /// What the device decides with the same options.
  [[nodiscard]] bool updates(const ApplyOptions& options) const;
  /// By tensor, whether any rank has a gradient.
  [[nodiscard]] const std::vector<std::uint8_t>& present() const { return present_; }

  /// Moves the host's record of the window as the device's has moved.
  void finish(OptimizerState& state) const;

 private:
  /// Returns whether any rank has an overflow flag.
  bool reduce(OptimizerState& state, bool takes_gradients);
  void conclude(OptimizerState& state, const CallArguments& arguments, bool measures,
                bool has_flag);

  bool closes_window_ = false;
  std::vector<std::uint8_t> has_own_;
  std::vector<std::uint8_t> present_;
  Control control_{};
};

}  // namespace fusestep::detail
