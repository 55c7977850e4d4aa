// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstddef>

// The caller's weights, as the exchange moves them between ranks.

namespace fusestep::detail {

/// One of the caller's arrays of a bucket's member.
Address callers_address(const OptimizerState& state, const Pipeline::Member& member, void* data,
                        DataType type);

/// Starts to give every rank the weights that the others own. Collective.
void start_sharing_weights(OptimizerState& state);
/// The same, and waits.
void share_weights(OptimizerState& state);
/// Gives every rank rank 0's weights of the tensors that were added last. Collective.
void broadcast_weights(const OptimizerState& state);

// These are local, and throw if the weights will never come.

void wait_for_weights(const OptimizerState& state);
void wait_for_weights(const OptimizerState& state, std::size_t tensor);

/// Before the library touches a weight. This rank's shard is whole even after a failure.
void wait_for_own_weights(const OptimizerState& state);

}  // namespace fusestep::detail
