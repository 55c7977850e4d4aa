// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "model.hpp"
#include "results.hpp"

#include <functional>
#include <vector>

namespace bench {

using Work = std::function<void()>;

/// Builds an optimizer for `group`, and returns work that takes one step of it.
Work stepper(const fusestep::Group& group, const fusestep::Options& options = {},
             const Space& space = {});

/// Repeats work that is too short to time in one run.
Work repeated(const Work& work, int times);

/// Times the contenders of one process in turn. On a device each timing covers many runs, as the
/// first after a wait finds the queue empty and the clocks low.
std::vector<Series> race(const std::vector<Work>& contenders, int rounds);

/// Keeps a device busy until its clocks have risen. Does nothing on the host.
void warm_up_device();

}  // namespace bench
