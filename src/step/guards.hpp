// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

// Turns a run that cannot make progress into an error. Kernels find the cause and raise an alarm,
// which the host reads without waiting. So the error comes from the next step, which does nothing.

namespace fusestep::detail {

/// Throws for an alarm, once.
void raise_alarms(const OptimizerState& state);

/// For a load, which ends their cause. The device must be idle.
void forget_alarms(const OptimizerState& state);

/// Before the first step on new weights: throws for bounds that cross, and for copies that differ
/// between ranks. Waits if there is something to check. Collective.
void check_inputs(OptimizerState& state);

/// Between `prepare` and the update of a fresh run's first steps; see GradientWatch. Collective.
void watch_gradients(OptimizerState& state);

}  // namespace fusestep::detail
