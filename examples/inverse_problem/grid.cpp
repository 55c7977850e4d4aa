// SPDX-License-Identifier: Apache-2.0
#include "inverse_problem/grid.hpp"

#include <stdexcept>

namespace example {
namespace {

struct LargestSquare {
  Field a, b;
  KOKKOS_FUNCTION void operator()(int i, int j, int k, double& largest) const {
    largest = Kokkos::fmax(largest, (a(i, j, k) - b(i, j, k)) * (a(i, j, k) - b(i, j, k)));
  }
};

struct SquaresInQuanta {
  Field a, b;
  double quantum;
  KOKKOS_FUNCTION void operator()(int i, int j, int k, std::int64_t& sum) const {
    const double difference = a(i, j, k) - b(i, j, k);
    sum += static_cast<std::int64_t>(Kokkos::round(difference * difference / quantum));
  }
};

}  // namespace

Grid::Grid() {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_Dims_create(ranks, 3, blocks_.data());
  if (blocks_[0] > side) throw std::runtime_error("more blocks on an axis than the cube has cells");
  const std::array<int, 3> periodic{};
  MPI_Cart_create(MPI_COMM_WORLD, 3, blocks_.data(), periodic.data(), 1, &comm_);
  MPI_Comm_rank(comm_, &rank_);
  std::array<int, 3> place{};
  MPI_Cart_coords(comm_, rank_, 3, place.data());
  for (int axis = 0; axis < 3; ++axis) {
    offsets_[axis] = side * place[axis] / blocks_[axis];
    extents_[axis] = side * (place[axis] + 1) / blocks_[axis] - offsets_[axis];
  }
}

Grid::~Grid() { MPI_Comm_free(&comm_); }

Kokkos::MDRangePolicy<Kokkos::Rank<3>> Grid::cells() const {
  return {{1, 1, 1}, {extents_[0] + 1, extents_[1] + 1, extents_[2] + 1}};
}

Field Grid::zeros() const {
  return Field("field", extents_[0] + 2, extents_[1] + 2, extents_[2] + 2);
}

Field Grid::field(const std::function<double(double, double, double)>& function) const {
  const Field result = zeros();
  const auto host = Kokkos::create_mirror_view(result);
  const auto centre = [&](int axis, int index) { return (offsets_[axis] + index - 0.5) / side; };
  for (int i = 1; i <= extents_[0]; ++i) {
    for (int j = 1; j <= extents_[1]; ++j) {
      for (int k = 1; k <= extents_[2]; ++k) {
        host(i, j, k) = function(centre(0, i), centre(1, j), centre(2, k));
      }
    }
  }
  Kokkos::deep_copy(result, host);
  return result;
}

Interior Grid::interior(const Field& field) const {
  const auto inside = [&](int axis) { return Kokkos::pair(1, extents_[axis] + 1); };
  return Kokkos::subview(field, inside(0), inside(1), inside(2));
}

Interior Grid::layer(const Field& field, int axis, int index) const {
  const auto range = [&](int other) {
    return other == axis ? Kokkos::pair(index, index + 1) : Kokkos::pair(1, extents_[other] + 1);
  };
  return Kokkos::subview(field, range(0), range(1), range(2));
}

void Grid::exchange_halos(const Field& field) const {
  for (int axis = 0; axis < 3; ++axis) {
    if (blocks_[axis] == 1) continue;
    for (const int direction : {1, -1}) {
      int from = 0, to = 0;
      MPI_Cart_shift(comm_, axis, direction, &from, &to);
      const Interior edge = layer(field, axis, direction > 0 ? extents_[axis] : 1);
      const Field packed("halo", edge.extent(0), edge.extent(1), edge.extent(2));
      Kokkos::deep_copy(packed, edge);
      const auto host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), packed);
      MPI_Sendrecv_replace(host.data(), static_cast<int>(host.size()), MPI_DOUBLE, to, 0, from, 0,
                           comm_, MPI_STATUS_IGNORE);
      if (from == MPI_PROC_NULL) continue;
      Kokkos::deep_copy(packed, host);
      Kokkos::deep_copy(layer(field, axis, direction > 0 ? 0 : extents_[axis] + 1), packed);
    }
  }
}

// A line search reads the misfit, so its path is the same on any grid only if that sum is. Integers
// add up alike in any order.
double Grid::squared_distance(const Field& a, const Field& b) const {
  double largest = 0;
  Kokkos::parallel_reduce("largest_square", cells(), LargestSquare{a, b},
                          Kokkos::Max<double>(largest));
  MPI_Allreduce(MPI_IN_PLACE, &largest, 1, MPI_DOUBLE, MPI_MAX, comm_);
  if (largest == 0) return 0;
  const double quantum = largest * (side * side * side) * 0x1p-62;
  std::int64_t sum = 0;
  Kokkos::parallel_reduce("squares", cells(), SquaresInQuanta{a, b, quantum}, sum);
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT64_T, MPI_SUM, comm_);
  return static_cast<double>(sum) * quantum;
}

std::vector<double> Grid::slice(const Field& field, int k) const {
  std::vector<double> values(std::size_t{side} * side);
  const auto host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), field);
  if (const int own = k - offsets_[2]; own >= 0 && own < extents_[2]) {
    for (int i = 0; i < extents_[0]; ++i) {
      for (int j = 0; j < extents_[1]; ++j) {
        values[(offsets_[0] + i) * side + offsets_[1] + j] = host(i + 1, j + 1, own + 1);
      }
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, values.data(), side * side, MPI_DOUBLE, MPI_SUM, comm_);
  return values;
}

}  // namespace example
