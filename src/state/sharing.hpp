// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

// The caller's arrays, as the exchange moves them between ranks.

namespace fusestep::detail {

FlatArray callers_weights(const OptimizerState& state, const StateBuffers& buffers);
/// Of the tensors that have one.
FlatArray callers_gradients(const OptimizerState& state, const StateBuffers& buffers);

/// Gives every rank the weights that the others own. Collective.
void share_weights(const OptimizerState& state);

}  // namespace fusestep::detail
