// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <span>

namespace fusestep::detail {

/// Throws on all ranks unless their pieces of each of these tensors cover it exactly. Collective.
void check_pieces_cover(const OptimizerState& state, std::span<const TensorEntry> tensors);

}  // namespace fusestep::detail
