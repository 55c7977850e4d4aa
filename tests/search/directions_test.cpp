// SPDX-License-Identifier: Apache-2.0
// The first trial of each line search, against the textbook forms of the two methods.

#include "support/objectives.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

double inner(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Values plus(Values a, double factor, const Values& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += factor * b[i];
  return a;
}

Values times(Values a, const Values& b) {
  std::ranges::transform(a, b, a.begin(), std::multiplies());
  return a;
}

struct Iterate {
  Values x, g;
};

/// Steps until a point has been accepted, and returns it.
Iterate next_iterate(Rig& rig, const Objective& objective) {
  const Report before = rig.optimizer.report();
  for (;;) {
    const Values x = rig.weights("w.0");
    evaluate(rig, objective);
    const Report report = rig.optimizer.report();
    REQUIRE(!report.finished);
    if (before.evaluations == 0 || report.iterations > before.iterations)
      return {x, objective.at(x).gradient};
  }
}

/// Nocedal's two loops, over the cells where `free` is 1, from the diagonal `factors`.
Values two_loops(const std::vector<Iterate>& iterates, const Values& free, const Values& factors) {
  std::vector<Iterate> pairs;
  for (std::size_t k = 1; k < iterates.size(); ++k) {
    const Iterate pair{times(plus(iterates[k].x, -1, iterates[k - 1].x), free),
                       times(plus(iterates[k].g, -1, iterates[k - 1].g), free)};
    if (inner(pair.x, pair.g) > 0) pairs.push_back(pair);
  }
  Values q = times(iterates.back().g, free);
  Values alphas(pairs.size());
  for (std::size_t k = pairs.size(); k-- > 0;) {
    alphas[k] = inner(pairs[k].x, q) / inner(pairs[k].x, pairs[k].g);
    q = plus(q, -alphas[k], pairs[k].g);
  }
  const auto& [s, y] = pairs.back();
  q = plus(Values(q.size()), inner(s, y) / inner(y, times(y, factors)), times(q, factors));
  for (std::size_t k = 0; k < pairs.size(); ++k)
    q = plus(q, alphas[k] - inner(pairs[k].g, q) / inner(pairs[k].x, pairs[k].g), pairs[k].x);
  return q;
}

TEST_CASE("L-BFGS steps as the two loops do on the free cells", "[search]") {
  const Tuned tuned({.chunk_size = 64, .gpu_walk_team = GENERATE(from_range(walks()))});
  const bool is_narrow = GENERATE(false, true);
  const Objective objective = obstacle(14);
  Values factors(objective.start.size());
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] = static_cast<double>(i % 29) / 8;
  constexpr int history = 3;
  Problem problem = objective.problem(Lbfgs{.history_size = history, .narrow_history = is_narrow});
  problem.groups[0].tensors[0].options.step_factor = Array(Type::fp64, factors).view();
  Rig rig(problem);
  std::vector<Iterate> iterates{next_iterate(rig, objective)};
  Values former;
  int changes = 0;
  for (int iteration = 0; iteration < 20; ++iteration) {
    iterates.push_back(next_iterate(rig, objective));
    if (iterates.size() > history + 1) iterates.erase(iterates.begin());
    const auto& [x, g] = iterates.back();
    Values free(x.size());
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double lower = objective.lower[i];
      free[i] =
          factors[i] == 0 || lower == objective.upper[i] || (x[i] <= lower && g[i] > 0) ? 0 : 1;
    }
    changes += std::exchange(former, free) != free ? 1 : 0;
    Values expected = plus(x, -1, two_loops(iterates, free, factors));
    for (std::size_t i = 0; i < x.size(); ++i)
      expected[i] = std::clamp(expected[i], objective.lower[i], objective.upper[i]);
    REQUIRE(within(rig.weights("w.0"), expected, Values(x.size(), is_narrow ? 1e-6 : 1e-9)));
  }
  CHECK(changes > 5);
}

TEST_CASE("Broyden steps as the formulas do on a whole matrix", "[search]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const std::size_t size = GENERATE(5, 530);
  const Objective objective = rosenbrock(size);
  Rig rig(objective.problem(Broyden{}));
  std::vector<Values> matrix;
  const auto product = [&](const Values& vector) {
    Values result;
    for (const Values& row : matrix) result.push_back(inner(row, vector));
    return result;
  };
  Iterate old = next_iterate(rig, objective);
  for (int iteration = 0; iteration < 8; ++iteration) {
    const Iterate now = next_iterate(rig, objective);
    const Values s = plus(now.x, -1, old.x), y = plus(now.g, -1, old.g);
    const double y_s = inner(y, s);
    for (std::size_t i = 0; iteration == 0 && i < size; ++i)
      matrix.emplace_back(size)[i] = y_s / inner(y, y);
    const Values z = product(y);
    const double y_z = inner(y, z), h = y_z / y_s;
    const double t = -inner(s, old.g) / inner(old.g, product(old.g));
    const double b = -t * inner(s, old.g) / y_s, a = b * h - 1;
    const double r = std::min(1.0, h * (1 - std::sqrt(std::abs(a) / (1 + a))));
    const double theta = std::max((r - 1) / a, std::min(1 / r, (1 - b) / b));
    const double sigma = 1 + a * theta, k = std::min(1.0, 1 / b);
    const double w = std::pow(std::abs(sigma), 1 / (1 - static_cast<double>(size)));
    const double tau = theta <= 0 ? std::min(k * w, sigma) : k * std::min(w, 1 / theta);
    const Values v = plus(plus(Values(size), 1 / y_s, s), -1 / y_z, z);
    for (std::size_t i = 0; i < size; ++i) {
      for (std::size_t j = 0; j < size; ++j) {
        const double scaled =
            matrix[i][j] - z[i] * z[j] / y_z + (1 - theta) / sigma * y_z * v[i] * v[j];
        matrix[i][j] = scaled / tau + s[i] * s[j] / y_s;
      }
    }
    const Values direction = product(now.g), step = plus(rig.weights("w.0"), -1, now.x);
    const double length = -inner(step, direction) / inner(direction, direction);
    REQUIRE(
        near(Readout{{"step", step}}, {{"step", plus(Values(size), -length, direction)}}, 1e-7));
    // The first trial is at most the whole step, and at most a little beyond the last fall.
    const double fall = objective.at(old.x).loss - objective.at(now.x).loss;
    CHECK(near({length}, {std::min(1.0, 2.02 * fall / inner(now.g, direction))}, 1e-7));
    old = now;
  }
}

}  // namespace
}  // namespace fusestep::test
