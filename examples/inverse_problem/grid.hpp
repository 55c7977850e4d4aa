// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <mpi.h>
#include <Kokkos_Core.hpp>

#include <array>
#include <functional>
#include <vector>

namespace example {

/// One rank's block of a cube of cells, with one layer of ghost cells around it.
using Field = Kokkos::View<double***>;
using Interior = Kokkos::View<double***, Kokkos::LayoutStride>;

/// The cube, divided among the ranks of MPI_COMM_WORLD by a Cartesian communicator.
class Grid {
 public:
  static constexpr int side = 20;

  Grid();
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;
  ~Grid();

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  /// How many blocks there are along each axis.
  [[nodiscard]] const std::array<int, 3>& blocks() const { return blocks_; }
  /// The global index of this rank's first cell.
  [[nodiscard]] const std::array<int, 3>& offsets() const { return offsets_; }
  /// This rank's cells, by their indices in a Field.
  [[nodiscard]] Kokkos::MDRangePolicy<Kokkos::Rank<3>> cells() const;

  [[nodiscard]] Field zeros() const;
  /// Makes a field from a function of x, y and z, each in (0, 1).
  [[nodiscard]] Field field(const std::function<double(double, double, double)>& function) const;
  [[nodiscard]] Interior interior(const Field& field) const;

  // The next three functions are collective.

  /// Fills the ghost cells from the neighbouring ranks. Ghost cells outside the cube stay 0.
  void exchange_halos(const Field& field) const;
  /// The sum over the whole cube of (a - b)^2.
  [[nodiscard]] double squared_distance(const Field& a, const Field& b) const;
  /// Returns the cells of the whole cube whose third index is `k`, row by row.
  [[nodiscard]] std::vector<double> slice(const Field& field, int k) const;

 private:
  /// Returns the cells of `field` whose index along `axis` is `index`.
  [[nodiscard]] Interior layer(const Field& field, int axis, int index) const;

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::array<int, 3> blocks_{};
  std::array<int, 3> offsets_{};
  std::array<int, 3> extents_{};
};

}  // namespace example
