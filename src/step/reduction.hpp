// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <fusestep/options.hpp>

#include <string>

// The stages of a step that bring the gradients of all tensors and ranks together.

namespace fusestep::detail {

/// Whether a sharded call with these options involves the other ranks.
bool is_collective_call(const OptimizerState& state, const StepOptions& options,
                        bool takes_gradients);
/// What the ranks must then agree on.
std::string describe_step(const OptimizerState& state, const StepOptions& options,
                          bool takes_gradients);

/// For such a call. Returns whether it closes a window, and otherwise does nothing.
bool reduce_gradients(OptimizerState& state);
/// Leaves the squares of the gradient that is applied in Call::gradient. Collective.
void measure_gradients(const OptimizerState& state);

}  // namespace fusestep::detail
