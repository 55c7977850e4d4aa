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

/// What a sharded call does between the stages that it shares with any other, in this order. The
/// device decides, but the host must know when to communicate, and so follows the window.
class ShardedCall {
 public:
  /// Before the opening, which it asks for a copy of the Control.
  ShardedCall(OptimizerState& state, CallArguments& arguments);

  /// Returns false if the call has nothing to do.
  bool follow_opening();
  /// Sums that have left this rank's window must follow a change of the caller's loss scale too.
  void rescale_reduced();
  /// Reduces the gradients if this call is due to. Returns whether it closes the window.
  bool reduce();
  /// Gives every rank the norm and the overflow flags of all. It is the call's one wait for the
  /// device, which also lets all ranks see an alarm in the same call.
  void agree_on_findings(bool measures);
  /// After a failure. It is possible only without a window, where the opening has changed nothing
  /// but records.
  void undo_opening() const;
  /// Brings the host's record of the window up to date, and returns whether the call updates the
  /// weights.
  [[nodiscard]] bool finish(const DecisionArguments& decision);

  [[nodiscard]] bool closes_window() const { return closes_window_; }

 private:
  OptimizerState& state_;
  bool takes_gradients_;
  bool has_scale_;
  bool has_flag_;  // at first this rank's, and after `reduce` any rank's
  bool closes_window_;
  bool reduces_;
  NextStep next_{};
  Control control_{};  // as the device has it before the decision
  std::vector<std::uint8_t> has_own_;
};

}  // namespace fusestep::detail
