// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"
#include "step/updater.hpp"

#include <fusestep/options.hpp>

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
  /// Checks the options, and moves to their execution space instance.
  void accept(const StepOptions& options);
  void start_call(std::string_view call, const StepOptions& options, bool takes_gradients,
                  bool measures);
  void finish_call(const ApplyOptions& options);
  void update() const;

  OptimizerState& state_;
  Updater& updater_;
  bool call_is_collective_ = false;
  bool call_takes_norms_ = false;
};

}  // namespace fusestep::detail
