// SPDX-License-Identifier: Apache-2.0
#include "backend/backend.hpp"
#include "backend/blas.hpp"
#include "build_options.hpp"
#include "commit.hpp"
#include "device/tuning.hpp"
#include "linalg/cpu_libraries.hpp"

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

std::string describe_products() {
  std::string blas = "no", narrow = "no";
#if FUSESTEP_HAS_BLAS
  blas = detail::describe_blas();
#endif
#if FUSESTEP_HAS_ONEDNN
  narrow = detail::onednn_multiplies_bfloat16() ? "yes" : "yes, but this CPU has no bf16";
#endif
  std::string text =
      "\nBLAS: " + blas + "\nLAPACK: " + yes_or_no(FUSESTEP_HAS_LAPACK) + "\noneDNN: " + narrow;
  if (!detail::backend::has_device || FUSESTEP_HAS_KOKKOS_KERNELS == 0) return text;
  const char* vendors = detail::backend::blas_name();
  return text + "\nproducts on the device: " + (vendors != nullptr ? vendors : "Kokkos Kernels");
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
       << "\nKokkos Kernels: " << yes_or_no(FUSESTEP_HAS_KOKKOS_KERNELS) << describe_products()
       << "\nNCCL: " << yes_or_no(FUSESTEP_HAS_NCCL);
  return text.str();
}

}  // namespace

const char* version() { return FUSESTEP_VERSION; }

const char* build_info() {
  static const std::string text = describe_build();
  return text.c_str();
}

}  // namespace fusestep
