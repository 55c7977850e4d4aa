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
/// The text on which the ranks must agree in a collective call.
std::string describe_step(const OptimizerState& state, const StepOptions& options,
                          bool takes_gradients);

/// The stages of a sharded call before the decision whether to update. The host must know that
/// decision, and reads the device once for it.
class ShardedCall {
 public:
  ShardedCall() = default;
  /// Opens the call, and reduces the gradients over the ranks if this call is due to.
  ShardedCall(OptimizerState& state, CallArguments arguments, bool measures);

  [[nodiscard]] bool closes_window() const { return closes_window_; }
  /// Whether the call updates the weights. The device reaches the same decision from these options.
  [[nodiscard]] bool updates(const ApplyOptions& options) const;
  /// By tensor, whether any rank has a gradient.
  [[nodiscard]] const std::vector<std::uint8_t>& present() const { return present_; }

  /// Brings the host's record of the window up to date with the device's.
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
