// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "common/ranks.hpp"

#include <Kokkos_Core.hpp>

#include <functional>
#include <vector>

namespace example {

/// One rank's rows of a square grid, between two ghost rows.
using Field = Kokkos::View<double**, Kokkos::LayoutRight>;
/// A field at each time step.
using History = std::vector<Field>;

/// Heat conduction, du/dt = div(k grad u) + heating, in a square plate cut into strips of rows, one
/// for each rank. k(i, j) is the conductivity between cell (i, j) and the next cell along either
/// axis. The first edge of each axis is insulated and the last is held at 0.
class Plate {
 public:
  static constexpr int side = 32;
  static constexpr int time_steps = 12;
  /// The explicit time step is stable up to this conductivity.
  static constexpr double largest_conductivity = 2;

  explicit Plate(const Ranks& ranks);

  [[nodiscard]] Range rows() const { return rows_; }
  /// A field with the values of a function of x and y, both in (0, 1).
  [[nodiscard]] Field field(const std::function<double(double, double)>& function) const;
  /// A field without its ghost rows.
  [[nodiscard]] Field interior(const Field& field) const;
  /// The sum over the whole plate of (a - b)^2.
  [[nodiscard]] double squared_distance(const Field& a, const Field& b) const;

  /// The temperatures over time, from a cold start and always with the same heating.
  [[nodiscard]] History simulate(const Field& conductivity) const;
  /// Half the squared distance between two histories.
  [[nodiscard]] double misfit(const History& simulated, const History& measured) const;
  /// Sets `gradient` to the misfit's derivative by the conductivity that gave `simulated`, with one
  /// sweep of the adjoint equation backwards in time.
  void misfit_gradient(const Field& conductivity, const History& simulated, const History& measured,
                       const Field& gradient) const;

 private:
  [[nodiscard]] Field zeros() const;
  void fill_ghosts(const Field& field) const;

  Ranks ranks_;
  Range rows_;
  History heating_;
};

}  // namespace example
