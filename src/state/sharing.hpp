// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstddef>
#include <cstdint>
#include <span>

// What the owners of shards give the other ranks: above all the caller's weights.

namespace fusestep::detail {

/// Moves the caller's large arrays onto huge pages, for the tensors from `first` on. MPI pins every
/// page that it copies between processes, which with small pages takes a fifth of a step. Local.
void prepare_callers_arrays(const OptimizerState& state, std::size_t first);

/// Starts to give every rank the weights that the others own. Collective.
void start_sharing_weights(OptimizerState& state);
/// Starts sharing the weights, and waits until they have arrived.
void share_weights(OptimizerState& state);
/// Gives every rank rank 0's weights of the tensors that were added last. Collective.
void broadcast_weights(const OptimizerState& state);
/// Completes a tensor's array on the host, of which each rank has filled in its own elements and
/// left the rest zero. Collective.
void gather_state(const OptimizerState& state, std::size_t tensor, DataType type,
                  std::span<std::uint8_t> values);
/// Replaces sums in the device's memory by their totals over all ranks. Collective.
void add_over_ranks(const OptimizerState& state, Span<SumPair> sums);

// These are local, and throw if the weights will never come.

void wait_for_weights(const OptimizerState& state);
void wait_for_weights(const OptimizerState& state, std::size_t tensor);

/// Call before the library touches a weight. It does not throw for a failed transfer, since this
/// rank's own shard is whole even then.
void wait_for_own_weights(const OptimizerState& state);

}  // namespace fusestep::detail
