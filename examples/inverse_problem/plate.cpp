// SPDX-License-Identifier: Apache-2.0
#include "inverse_problem/plate.hpp"

#include <array>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

namespace example {
namespace {

constexpr int side = Plate::side;
constexpr double time_step = 0.25 / Plate::largest_conductivity;

/// The differences from a cell to the next along each axis.
struct Slope {
  double down, right;

  KOKKOS_FUNCTION Slope(const Field& u, int i, int j)
      : down(u(i + 1, j) - u(i, j)), right((j + 1 < side ? u(i, j + 1) : 0) - u(i, j)) {}
};

/// The time step's matrix is symmetric, so this moves the adjoint too.
KOKKOS_INLINE_FUNCTION double advanced(const Field& k, const Field& u, int i, int j) {
  const Slope slope(u, i, j);
  const double from_above = k(i - 1, j) * (u(i - 1, j) - u(i, j));
  const double from_left = j > 0 ? k(i, j - 1) * (u(i, j - 1) - u(i, j)) : 0;
  return u(i, j) + time_step * (k(i, j) * (slope.down + slope.right) + from_above + from_left);
}

struct ForwardStep {
  Field k, heating, now, next;
  KOKKOS_FUNCTION void operator()(int i, int j) const {
    next(i, j) = advanced(k, now, i, j) + heating(i, j);
  }
};

/// From the adjoint of the next time step: that of this one, and this one's part of the gradient.
struct AdjointStep {
  Field k, simulated, measured, next_adjoint, adjoint, gradient;

  KOKKOS_FUNCTION void operator()(int i, int j) const {
    adjoint(i, j) = advanced(k, next_adjoint, i, j) + simulated(i, j) - measured(i, j);
    const Slope u(simulated, i, j), lambda(next_adjoint, i, j);
    gradient(i, j) -= time_step * (u.down * lambda.down + u.right * lambda.right);
  }
};

struct SquaredDistance {
  Field a, b;
  KOKKOS_FUNCTION void operator()(int i, int j, double& sum) const {
    sum += (a(i, j) - b(i, j)) * (a(i, j) - b(i, j));
  }
};

auto cells(Range rows) {
  return Kokkos::MDRangePolicy<Kokkos::Rank<2>>({1, 0}, {rows.size() + 1, side});
}

}  // namespace

Plate::Plate(const Ranks& ranks)
    : ranks_(ranks), rows_(Range{.end = side}.part(ranks.rank, ranks.count)) {
  if (ranks.count > side) {
    throw std::runtime_error("more ranks than the plate's " + std::to_string(side) + " rows");
  }
  // Conductivity shows only where heat flows, so the pattern of heating turns from step to step.
  for (int n = 0; n < time_steps; ++n) {
    const double along_x = 30 * std::cos(n), along_y = 30 * std::sin(n);
    heating_.push_back(
        field([&](double x, double y) { return std::sin(along_x * x + along_y * y + n); }));
  }
}

Field Plate::zeros() const { return Field("field", rows_.size() + 2, side); }

Field Plate::field(const std::function<double(double, double)>& function) const {
  const Field result = zeros();
  const auto host = Kokkos::create_mirror_view(result);
  for (int i = 0; i < rows_.size(); ++i) {
    for (int j = 0; j < side; ++j) {
      host(i + 1, j) = function((rows_.begin + i + 0.5) / side, (j + 0.5) / side);
    }
  }
  Kokkos::deep_copy(result, host);
  return result;
}

Field Plate::interior(const Field& field) const {
  return Kokkos::subview(field, Kokkos::pair(1, rows_.size() + 1), Kokkos::ALL);
}

// Ghost rows beyond the plate stay 0, which gives both kinds of edge.
void Plate::fill_ghosts(const Field& field) const {
  if (ranks_.count == 1) return;
  using HostRow = Kokkos::View<double*, Kokkos::LayoutRight, Kokkos::HostSpace>;
  const auto pass = [&](int distance, int edge, int ghost) {
    std::array<double, side> sent{}, received{};
    Kokkos::deep_copy(HostRow(sent.data(), side), Kokkos::subview(field, edge, Kokkos::ALL));
    ranks_.shift(distance, sent, received);
    Kokkos::deep_copy(Kokkos::subview(field, ghost, Kokkos::ALL), HostRow(received.data(), side));
  };
  pass(1, rows_.size(), 0);
  pass(-1, 1, rows_.size() + 1);
}

double Plate::squared_distance(const Field& a, const Field& b) const {
  double sum = 0;
  Kokkos::parallel_reduce("squared_distance", cells(rows_), SquaredDistance{a, b}, sum);
  return ranks_.sum(sum);
}

History Plate::simulate(const Field& conductivity) const {
  fill_ghosts(conductivity);
  History history{zeros()};
  for (int n = 0; n < time_steps; ++n) {
    const Field next = zeros();
    Kokkos::parallel_for("forward", cells(rows_),
                         ForwardStep{conductivity, heating_[n], history.back(), next});
    fill_ghosts(next);
    history.push_back(next);
  }
  return history;
}

double Plate::misfit(const History& simulated, const History& measured) const {
  double sum = 0;
  for (int n = 1; n <= time_steps; ++n) sum += squared_distance(simulated[n], measured[n]);
  return sum / 2;
}

void Plate::misfit_gradient(const Field& conductivity, const History& simulated,
                            const History& measured, const Field& gradient) const {
  Kokkos::deep_copy(gradient, 0);
  Field adjoint = zeros(), next_adjoint = zeros();
  for (int n = time_steps; n >= 0; --n) {
    Kokkos::parallel_for(
        "adjoint", cells(rows_),
        AdjointStep{conductivity, simulated[n], measured[n], next_adjoint, adjoint, gradient});
    fill_ghosts(adjoint);
    std::swap(adjoint, next_adjoint);
  }
}

}  // namespace example
