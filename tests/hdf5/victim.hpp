// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/fusestep.hpp>

namespace fusestep::test {

/// Lion with a gradient of 1 everywhere, so that after n steps every weight is exactly -n.
struct VictimModel {
  VictimModel() { Kokkos::deep_copy(gradient, 1); }

  [[nodiscard]] Group group() const {
    return Group("all", Lion{.lr = 1}).add("w", weight, gradient);
  }
  [[nodiscard]] Optimizer optimizer() const { return {Kokkos::DefaultExecutionSpace(), {group()}}; }

  Kokkos::View<float*> weight{"weight", 200'000};
  Kokkos::View<float*> gradient{"gradient", 200'000};
};

}  // namespace fusestep::test
