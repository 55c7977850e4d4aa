// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <vector>

namespace fusestep::detail {

/// Gives each job to one worker: the costliest first, each to the least loaded. `loads` holds the
/// workers' loads so far, and is updated. If they all start at 0, no load exceeds the best possible
/// maximum by more than a third.
std::vector<int> assign_owners(const std::vector<double>& costs, std::vector<double>& loads);

}  // namespace fusestep::detail
