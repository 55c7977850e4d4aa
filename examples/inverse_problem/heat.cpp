// SPDX-License-Identifier: Apache-2.0
#include "inverse_problem/heat.hpp"

#include <cmath>
#include <utility>

namespace example {
namespace {

constexpr double time_step = 1 / (6 * Heat::largest_conductivity);

/// The differences from a cell to the next along each axis.
struct Slope {
  double x, y, z;

  KOKKOS_FUNCTION Slope(const Field& u, int i, int j, int l)
      : x(u(i + 1, j, l) - u(i, j, l)),
        y(u(i, j + 1, l) - u(i, j, l)),
        z(u(i, j, l + 1) - u(i, j, l)) {}
};

/// Returns `u` at one cell after a time step of conduction. The step's matrix is symmetric, so the
/// adjoint equation uses this function too.
KOKKOS_INLINE_FUNCTION double advanced(const Field& k, const Field& u, int i, int j, int l) {
  const Slope slope(u, i, j, l);
  const double here = u(i, j, l);
  const double from_behind = k(i - 1, j, l) * (u(i - 1, j, l) - here) +
                             k(i, j - 1, l) * (u(i, j - 1, l) - here) +
                             k(i, j, l - 1) * (u(i, j, l - 1) - here);
  return here + time_step * (k(i, j, l) * (slope.x + slope.y + slope.z) + from_behind);
}

struct ForwardStep {
  Field k, heating, now, next;
  KOKKOS_FUNCTION void operator()(int i, int j, int l) const {
    next(i, j, l) = advanced(k, now, i, j, l) + heating(i, j, l);
  }
};

/// Computes this time step's adjoint from the next step's, and adds this step's part to the
/// gradient.
struct AdjointStep {
  Field k, simulated, measured, next_adjoint, adjoint, gradient;

  KOKKOS_FUNCTION void operator()(int i, int j, int l) const {
    adjoint(i, j, l) = advanced(k, next_adjoint, i, j, l) + simulated(i, j, l) - measured(i, j, l);
    const Slope u(simulated, i, j, l), lambda(next_adjoint, i, j, l);
    gradient(i, j, l) -= time_step * (u.x * lambda.x + u.y * lambda.y + u.z * lambda.z);
  }
};

}  // namespace

Heat::Heat(const Grid& grid) : grid_(grid) {
  // Temperatures reveal the conductivity only where heat flows, so the heating pattern changes
  // direction at each step.
  for (int n = 0; n < time_steps; ++n) {
    heating_.push_back(grid.field([n](double x, double y, double z) {
      return std::sin(20 * (std::cos(n) * x + std::sin(n) * y + std::cos(2.5 * n) * z) + n);
    }));
  }
}

History Heat::simulate(const Field& conductivity) const {
  grid_.exchange_halos(conductivity);
  History history{grid_.zeros()};
  for (int n = 0; n < time_steps; ++n) {
    const Field next = grid_.zeros();
    Kokkos::parallel_for("forward", grid_.cells(),
                         ForwardStep{conductivity, heating_[n], history.back(), next});
    grid_.exchange_halos(next);
    history.push_back(next);
  }
  return history;
}

double Heat::misfit(const History& simulated, const History& measured) const {
  double sum = 0;
  for (int n = 1; n <= time_steps; ++n) sum += grid_.squared_distance(simulated[n], measured[n]);
  return sum / 2;
}

void Heat::misfit_gradient(const Field& conductivity, const History& simulated,
                           const History& measured, const Field& gradient) const {
  Kokkos::deep_copy(gradient, 0);
  Field adjoint = grid_.zeros(), next_adjoint = grid_.zeros();
  for (int n = time_steps; n >= 0; --n) {
    Kokkos::parallel_for(
        "adjoint", grid_.cells(),
        AdjointStep{conductivity, simulated[n], measured[n], next_adjoint, adjoint, gradient});
    grid_.exchange_halos(adjoint);
    std::swap(adjoint, next_adjoint);
  }
}

}  // namespace example
