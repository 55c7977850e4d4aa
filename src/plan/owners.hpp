// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <vector>

namespace fusestep::detail {

/// Gives each job to one of `workers`: the costliest first, each to the least loaded. No load then
/// exceeds the best possible by more than a third.
std::vector<int> assign_owners(const std::vector<double>& costs, int workers);

}  // namespace fusestep::detail
