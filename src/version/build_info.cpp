// SPDX-License-Identifier: Apache-2.0
#include "build_options.hpp"
#include "commit.hpp"
#include "device/tuning.hpp"

#include <fusestep/config.hpp>

#include <Kokkos_Core.hpp>
#if FUSESTEP_HAS_MPI
#include <mpi.h>
#endif
#if FUSESTEP_HAS_HDF5
#include <hdf5.h>
#endif

#include <array>
#include <cstddef>
#include <sstream>
#include <string>
#include <string_view>

namespace fusestep {
namespace {

const char* yes_or_no(int is_present) { return is_present != 0 ? "yes" : "no"; }

std::string describe_mpi() {
#if FUSESTEP_HAS_MPI
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view all = text.data();
  return std::string(all.substr(0, all.find_first_of(",\n")));
#else
  return "no";
#endif
}

const char* describe_hdf5() {
#if FUSESTEP_HAS_HDF5
  return H5_VERSION;
#else
  return "no";
#endif
}

std::string describe_build() {
  constexpr std::array instruction_sets{"the compiler's default", "AVX2", "AVX-512"};
  std::ostringstream text;
  text << "FuseStep " FUSESTEP_VERSION "\ncommit: " FUSESTEP_COMMIT "\ncompiler: " FUSESTEP_COMPILER
       << "\nKokkos: " << KOKKOS_VERSION_MAJOR << '.' << KOKKOS_VERSION_MINOR << '.'
       << KOKKOS_VERSION_PATCH << "\nbackend: " << Kokkos::DefaultExecutionSpace::name()
       << "\nhost backend: " << Kokkos::DefaultHostExecutionSpace::name() << "\nCPU vectors: "
       << instruction_sets.at(static_cast<std::size_t>(detail::best_instruction_set()))
       << "\nMPI: " << describe_mpi() << "\nHDF5: " << describe_hdf5()
       << "\nKokkos Kernels: " << yes_or_no(FUSESTEP_HAS_KOKKOS_KERNELS)
       << "\nBLAS: " << yes_or_no(FUSESTEP_HAS_BLAS) << "\nNCCL: " << yes_or_no(FUSESTEP_HAS_NCCL);
  return text.str();
}

}  // namespace

const char* version() { return FUSESTEP_VERSION; }

const char* build_info() {
  static const std::string text = describe_build();
  return text.c_str();
}

}  // namespace fusestep
