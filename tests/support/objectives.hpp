// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/rig.hpp"

#include <functional>

// Problems for L-BFGS and Broyden, from their formulas.

namespace fusestep::test {

struct Evaluated {
  double loss;
  Values gradient;
};

struct Objective {
  std::function<Evaluated(const Values&)> at;
  Values start;
  Values lower{};  ///< empty for none
  Values upper{};

  /// One tensor, named "w.0".
  [[nodiscard]] Problem problem(const Rule& rule, Type type = Type::fp64) const;
};

/// The chained function, whose minimum is 0 at all ones.
Objective rosenbrock(std::size_t size);
/// A tridiagonal quadratic whose minimum is 0 at (1, 2, 3, ...) / size.
Objective quadratic(std::size_t size);
/// CUTEst's TORSION1 and OBSTCLAE, on a square grid of this side.
Objective torsion(int side);
Objective obstacle(int side);

/// Evaluates the objective at the weights of "w.0", and takes one step.
void evaluate(Rig& rig, const Objective& objective);
/// Goes on until the search has finished. Returns the weights after each step, end to end.
Values path_of(Rig& rig, const Objective& objective, int most_evaluations = 2000);

}  // namespace fusestep::test
