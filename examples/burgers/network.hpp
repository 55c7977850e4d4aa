// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <random>
#include <vector>

namespace example {

inline constexpr double pi = Kokkos::numbers::pi;

/// A physics-informed network for Burgers' equation, u_t + u u_x = nu u_xx, on x in [-1, 1] and t
/// in [0, 1]. Its form u = -sin(pi x) + t (1 - x^2) N(t, x) meets the initial and boundary
/// conditions. N has four hidden layers of 20 tanh units, and so 1,341 weights.
class Network {
 public:
  static constexpr double viscosity = 0.01 / pi;
  static constexpr int width = 20;
  static constexpr int layers = 5;

  using Matrix = Kokkos::View<double**, Kokkos::LayoutRight>;
  /// Rows of t and x.
  using Points = Kokkos::View<double* [2], Kokkos::LayoutRight, Kokkos::HostSpace>;

  struct Layer {
    Matrix weight;  ///< a row for each output
    Kokkos::View<double*> bias;
  };
  using Layers = Kokkos::Array<Layer, layers>;

  explicit Network(std::mt19937_64& random);

  /// Returns the mean square of the equation's residual at these points, and sets `gradients`.
  double evaluate(const Points& points);
  [[nodiscard]] std::vector<double> solution(const Points& points) const;
  [[nodiscard]] std::vector<double> residuals(const Points& points) const;

  Layers weights;
  Layers gradients;

 private:
  Matrix partial_;  // the gradients and the loss of each batch of points
};

}  // namespace example
