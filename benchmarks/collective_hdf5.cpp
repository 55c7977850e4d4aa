// SPDX-License-Identifier: Apache-2.0
// fusestep-bench-hdf5 FOLDER: our save of a column-major field on a process grid, against parallel
// HDF5's collective writes of the same three arrays. Both end when the file is on the disk.

#include "results.hpp"

#include "formats/strided.hpp"

#include <fusestep/fusestep.hpp>

#include <hdf5.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Field = Kokkos::View<double***, Kokkos::LayoutLeft, Kokkos::HostSpace>;
using Axes = std::array<hsize_t, 3>;

constexpr hsize_t side = 256;

hid_t require(hid_t result) {
  if (result < 0) throw std::runtime_error("a call to HDF5 failed");
  return result;
}

/// With `reverses_axes` the file has the field's own order, and so is not one of ours.
void write_collectively(const std::string& path, const Field& field, Axes offsets,
                        bool reverses_axes, std::vector<double>& row_major) {
  Axes block{field.extent(0), field.extent(1), field.extent(2)};
  const auto [nx, ny, nz] =
      std::array{field.extent_int(0), field.extent_int(1), field.extent_int(2)};
  if (reverses_axes) {
    std::ranges::reverse(block);
    std::ranges::reverse(offsets);
  }
  const hid_t access = require(H5Pcreate(H5P_FILE_ACCESS));
  require(H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL));
  const hid_t transfer = require(H5Pcreate(H5P_DATASET_XFER));
  require(H5Pset_dxpl_mpio(transfer, H5FD_MPIO_COLLECTIVE));
  const hid_t file = require(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access));
  const hid_t whole = require(H5Screate_simple(3, Axes{side, side, side}.data(), nullptr));
  const hid_t own = require(H5Screate_simple(3, block.data(), nullptr));
  require(
      H5Sselect_hyperslab(whole, H5S_SELECT_SET, offsets.data(), nullptr, block.data(), nullptr));
  for (const char* name : {"weight", "first_moment", "second_moment"}) {
    if (!reverses_axes) {
      fusestep::detail::copy_strided(
          sizeof(double),
          {reinterpret_cast<std::byte*>(row_major.data()), {std::int64_t{ny} * nz, nz, 1}},
          {reinterpret_cast<std::byte*>(field.data()), {1, nx, std::int64_t{nx} * ny}},
          {nx, ny, nz});
    }
    const hid_t dataset = require(
        H5Dcreate2(file, name, H5T_NATIVE_DOUBLE, whole, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
    require(H5Dwrite(dataset, H5T_NATIVE_DOUBLE, own, whole, transfer,
                     reverses_axes ? field.data() : row_major.data()));
    H5Dclose(dataset);
  }
  require(H5Fflush(file, H5F_SCOPE_GLOBAL));
  for (const hid_t space : {own, whole}) H5Sclose(space);
  for (const hid_t list : {transfer, access}) H5Pclose(list);
  require(H5Fclose(file));
}

void run(const std::filesystem::path& folder) {
  int rank = 0;
  int ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != 4) throw std::runtime_error("expected 4 ranks");
  constexpr hsize_t half = side / 2;
  const Axes offsets{0, rank % 2 * half, rank / 2 * half};
  const Field weight("weight", side, half, half), gradient("gradient", side, half, half);
  Kokkos::deep_copy(gradient, 0.01);
  const fusestep::Piece piece{.global_shape = {side, side, side},
                              .offsets = {offsets.begin(), offsets.end()}};
  fusestep::Optimizer optimizer(
      Kokkos::DefaultHostExecutionSpace(),
      {fusestep::Group("field", fusestep::Adam{}).add("w", weight, gradient, {.piece = piece})}, {},
      fusestep::Sharding{.comm = MPI_COMM_WORLD});
  optimizer.step();

  const std::string ours = folder / "ours.h5", theirs = folder / "collective.h5";
  std::vector<double> row_major(weight.size());
  const auto times =
      bench::interleave({[&] { fusestep::save(optimizer, ours); },
                         [&] { write_collectively(theirs, weight, offsets, false, row_major); },
                         [&] { write_collectively(theirs, weight, offsets, true, row_major); }},
                        7, [] { MPI_Barrier(MPI_COMM_WORLD); });
  if (rank != 0) return;
  bench::Results results(&std::cout, "AdamW's arrays of a column-major field of 256^3, on 4 ranks");
  results.add("a save", times[0], "collective HDF5", times[1]);
  results.add("a save", times[0], "the same, with reversed axes", times[2]);
  for (const std::string& path : {ours, theirs}) std::filesystem::remove(path);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: mpiexec -n 4 fusestep-bench-hdf5 FOLDER");
  MPI_Init(&argc, &argv);
  {
    const Kokkos::ScopeGuard kokkos;
    run(argv[1]);
  }
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fusestep-bench-hdf5: " << error.what() << '\n';
  return 1;
}
