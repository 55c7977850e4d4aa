// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <fusestep/options.hpp>

#include <string_view>

// Refuses by name what makes no sense in a search. The checks pass an optimizer of other rules.

namespace fusestep::detail {

/// For a list that has just got the groups from `first_new` on.
void check_for_search(const OptimizerState& state, std::size_t first_new);
void check_step_for_search(const OptimizerState& state, const StepOptions& options,
                           bool takes_gradients, bool is_whole_step);
/// Throws unless the optimizer searches.
Search& search_for(const OptimizerState& state, std::string_view call);

}  // namespace fusestep::detail
