// SPDX-License-Identifier: Apache-2.0
#include "burgers/problem.hpp"

#include <cmath>
#include <numeric>

namespace example {
namespace {

constexpr int times = 50;
constexpr int places = 256;

/// The integrals of Cole and Hopf. The trapezoidal rule takes them to full precision.
double exact_solution(double t, double x) {
  constexpr double nu = Network::viscosity;
  double above = 0, below = 0;
  for (int k = -300; k <= 300; ++k) {
    const double z = k / 20.0, y = x - std::sqrt(4 * nu * t) * z;
    const double weight = std::exp(-z * z - std::cos(pi * y) / (2 * pi * nu));
    above -= weight * std::sin(pi * y);
    below += weight;
  }
  return above / below;
}

}  // namespace

Network::Points uniform_points(std::mt19937_64& random, int count) {
  const Network::Points points("points", count);
  std::uniform_real_distribution<double> unit;
  for (int k = 0; k < count; ++k) {
    points(k, 0) = unit(random);
    points(k, 1) = 2 * unit(random) - 1;
  }
  return points;
}

Network::Points adapted_points(std::mt19937_64& random, int count, const Network& network) {
  const Network::Points candidates = uniform_points(random, 20 * count);
  std::vector<double> odds = network.residuals(candidates);
  for (double& each : odds) each = std::abs(each);
  const double mean = std::reduce(odds.begin(), odds.end()) / static_cast<double>(odds.size());
  for (double& each : odds) each += mean;
  std::discrete_distribution<int> choose(odds.begin(), odds.end());
  const Network::Points points("points", count);
  for (int k = 0; k < count; ++k) {
    const int chosen = choose(random);
    for (int axis = 0; axis < 2; ++axis) points(k, axis) = candidates(chosen, axis);
  }
  return points;
}

Reference::Reference() : grid_("grid", times * places) {
  for (int k = 0; k < times * places; ++k) {
    const int time = k / places;
    grid_(k, 0) = time / (times - 1.0);
    grid_(k, 1) = 2 * (k % places) / (places - 1.0) - 1;
    exact_.push_back(exact_solution(grid_(k, 0), grid_(k, 1)));
  }
}

double Reference::error_of(const Network& network) const {
  const std::vector<double> found = network.solution(grid_);
  double error = 0, size = 0;
  for (std::size_t k = 0; k < found.size(); ++k) {
    error += std::pow(found[k] - exact_[k], 2);
    size += std::pow(exact_[k], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace example
