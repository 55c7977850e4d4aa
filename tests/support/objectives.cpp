// SPDX-License-Identifier: Apache-2.0
#include "support/objectives.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

/// The energy of a membrane under a constant force, with its edge fixed at 0.
template <class Limits>
Objective membrane(int side, double force, const Limits& limits_at) {
  const double h = 1.0 / (side - 1);
  Objective objective{[=](const Values& x) {
                        Evaluated found{0, Values(x.size())};
                        for (int i = 1; i + 1 < side; ++i) {
                          for (int k = i * side + 1; k + 1 < (i + 1) * side; ++k) {
                            found.loss -= force * h * h * x[k];
                            found.gradient[k] -= force * h * h;
                            for (const int other : {k - 1, k + 1, k - side, k + side}) {
                              const double stretch = x[other] - x[k];
                              found.loss += stretch * stretch / 4;
                              found.gradient[other] += stretch / 2;
                              found.gradient[k] -= stretch / 2;
                            }
                          }
                        }
                        return found;
                      },
                      {}};
  for (int i = 0; i < side; ++i) {
    for (int j = 0; j < side; ++j) {
      const int depth = std::min({i, j, side - 1 - i, side - 1 - j});
      const auto [lower, upper] =
          depth == 0 ? std::pair(0.0, 0.0) : limits_at(i * h, j * h, depth * h);
      objective.lower.push_back(lower);
      objective.upper.push_back(upper);
      objective.start.push_back(std::min(upper, 1.0));
    }
  }
  return objective;
}

}  // namespace

Problem Objective::problem(const Rule& rule, Type type) const {
  TensorOptions options;
  if (!lower.empty()) options.lower_bound = Array(type, lower).view();
  if (!upper.empty()) options.upper_bound = Array(type, upper).view();
  return one_group(rule, {{"w.0", round_to(type, start), type, false, options}});
}

Objective rosenbrock(std::size_t size) {
  Values start(size, 1);
  for (std::size_t i = 0; i < size; i += 2) start[i] = -1.2;
  return {[](const Values& x) {
            Evaluated found{0, Values(x.size())};
            for (std::size_t i = 0; i + 1 < x.size(); ++i) {
              const double valley = x[i + 1] - x[i] * x[i];
              found.loss += 100 * valley * valley + (1 - x[i]) * (1 - x[i]);
              found.gradient[i] += -400 * x[i] * valley - 2 * (1 - x[i]);
              found.gradient[i + 1] += 200 * valley;
            }
            return found;
          },
          start};
}

Objective quadratic(std::size_t size) {
  return {[](Values x) {
            const auto n = static_cast<double>(x.size());
            for (std::size_t i = 0; i < x.size(); ++i) x[i] -= static_cast<double>(i + 1) / n;
            Evaluated found{0, Values(x.size())};
            for (std::size_t i = 0; i < x.size(); ++i) {
              const double beside = (i > 0 ? x[i - 1] : 0) + (i + 1 < x.size() ? x[i + 1] : 0);
              found.gradient[i] = (2.25 + static_cast<double>(i % 7)) * x[i] - beside;
              found.loss += x[i] * found.gradient[i] / 2;
            }
            return found;
          },
          Values(size)};
}

Objective torsion(int side) {
  return membrane(side, 5, [](double, double, double depth) { return std::pair(-depth, depth); });
}

Objective obstacle(int side) {
  return membrane(side, 1, [](double x, double y, double) {
    return std::pair(std::sin(3.2 * x) * std::sin(3.3 * y), 2000.0);
  });
}

void evaluate(Rig& rig, const Objective& objective) {
  const auto [loss, gradient] = objective.at(rig.weights("w.0"));
  rig.step({{"w.0", gradient}}, {.loss = loss});
}

Values path_of(Rig& rig, const Objective& objective, int most_evaluations) {
  Values path;
  for (int k = 0; k < most_evaluations && !rig.optimizer.report().finished; ++k) {
    evaluate(rig, objective);
    std::ranges::copy(rig.weights("w.0"), std::back_inserter(path));
  }
  return path;
}

}  // namespace fusestep::test
