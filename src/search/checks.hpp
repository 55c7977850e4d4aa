// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <fusestep/options.hpp>

#include <string_view>

// Refuses by name what makes no sense in a search. The checks pass an optimizer of other rules.

namespace fusestep::detail {

/// For the groups and tensors that the optimizer is about to have.
void check_for_search(const OptimizerState& state, const TensorList& list);
void check_step_for_search(const OptimizerState& state, const StepOptions& options,
                           bool takes_gradients, bool is_whole_step);
/// Throws unless the optimizer searches.
Search& search_for(const OptimizerState& state, std::string_view call);

}  // namespace fusestep::detail
