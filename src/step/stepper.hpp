// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"
#include "step/sharded_call.hpp"
#include "step/updater.hpp"

#include <fusestep/options.hpp>

#include <optional>
#include <string_view>

namespace fusestep::detail {

/// The stages of a step, in order: open, accumulate, reduce, measure, decide, update, share. For
/// one process the same kernels are enqueued at every call, and the host learns nothing from them.
class Stepper {
 public:
  Stepper(OptimizerState& state, Updater& updater) : state_(state), updater_(updater) {}
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;

  void step(const StepOptions& options, bool takes_gradients);
  void measure(const StepOptions& options);
  void apply(const ApplyOptions& options);

 private:
  /// Where a call fills the gradients with zeros.
  enum class Zeroing : std::uint8_t { none, in_accumulation, in_update, afterwards };

  [[nodiscard]] Zeroing zeroing_for(const StepOptions& options, bool is_whole_step) const;
  /// Checks the options, and moves to their execution space instance.
  void accept(const StepOptions& options, bool is_whole_step);
  void start_call(std::string_view call, const StepOptions& options, bool takes_gradients,
                  bool measures);
  ApplyOptions agree_on(const ApplyOptions& options);
  void finish_call(const ApplyOptions& options);
  void update(bool may_update);
  void update_and_share(bool may_update);
  /// Runs `stages`. If MPI fails in them, nothing stays under way, and later steps are refused.
  template <class Stages>
  void guard_exchange(const Stages& stages);

  OptimizerState& state_;
  Updater& updater_;
  std::optional<ShardedCall> sharded_;
  bool call_is_collective_ = false;
  bool call_takes_norms_ = false;
  Zeroing zeroing_ = Zeroing::none;
};

/// Fills every bound gradient with zeros, in a pass of its own. None may be const.
void zero_gradients(OptimizerState& state);

}  // namespace fusestep::detail
