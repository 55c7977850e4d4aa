// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "race.hpp"
#include "uses/problem.hpp"

#include <vector>

namespace bench {

struct Interface {
  const char* name;
  /// Returns work that makes one call to `step`. It is empty if the language lacks the use's types.
  Work (*stepper)(const Problem& problem);
};

/// C++ first, and then the other compiled languages of this build.
std::vector<Interface> compiled_interfaces();

}  // namespace bench
