// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "inverse_problem/grid.hpp"

#include <vector>

namespace example {

/// A field at each time step.
using History = std::vector<Field>;

/// Heat conduction in the cube: du/dt = div(k grad u) + heating. k(i, j, l) is the conductivity
/// between that cell and the next along any axis. The first face on each axis is insulated, and the
/// last is held at 0.
class Heat {
 public:
  static constexpr int time_steps = 12;
  /// The explicit time step is stable up to this conductivity.
  static constexpr double largest_conductivity = 2;

  explicit Heat(const Grid& grid);

  /// The temperatures over time, from a cold start and always with the same heating.
  [[nodiscard]] History simulate(const Field& conductivity) const;
  /// Half the squared distance between two histories.
  [[nodiscard]] double misfit(const History& simulated, const History& measured) const;
  /// Sets `gradient` to the misfit's derivative by the conductivity that gave `simulated`, with one
  /// sweep of the adjoint equation backwards in time.
  void misfit_gradient(const Field& conductivity, const History& simulated, const History& measured,
                       const Field& gradient) const;

 private:
  const Grid& grid_;
  History heating_;
};

}  // namespace example
