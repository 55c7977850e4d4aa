// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

namespace fusestep::detail {

/// Puts the averages in the weights' place, or takes them out again. Collective.
void swap_averages(OptimizerState& state);

}  // namespace fusestep::detail
