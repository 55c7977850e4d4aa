// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <vector>

namespace fusestep::detail {

/// Gives each job to one worker: the costliest first, each to the least loaded. From idle workers,
/// no load then exceeds the best possible by more than a third. `loads` has the work they have so
/// far.
std::vector<int> assign_owners(const std::vector<double>& costs, std::vector<double>& loads);

}  // namespace fusestep::detail
