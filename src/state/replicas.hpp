// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

// Each rank updates only its shard of a tensor, and gives it to the others. So if their copies
// differed, the result would be a patchwork of them.

namespace fusestep::detail {

/// A pseudo-random number for a rank, such that those of all `group` add up to 0. So the sum over
/// ranks of coefficient times digest is 0 if the digests are equal within every group.
std::uint64_t zero_sum_coefficient(std::span<const int> group, int rank);

/// Whether all ranks that hold the same part of a tensor's array have this digest. Collective.
bool replicas_agree(const OptimizerState& state, std::size_t tensor, Extent extent,
                    std::uint64_t digest);

/// Throws if a weight, a bound or a step factor differs between the ranks that hold it. It reads
/// them all, and so does nothing once OptimizerState::inputs_are_checked. Collective.
void compare_replicas(const OptimizerState& state, std::string_view call);

}  // namespace fusestep::detail
