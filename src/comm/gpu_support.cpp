// SPDX-License-Identifier: Apache-2.0
#include "comm/gpu_support.hpp"

#include <mpi.h>
#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string_view>

namespace fusestep::detail {
namespace {

bool mpi_claims_gpu([[maybe_unused]] backend::Kind gpu) {
#if defined(OMPI_HAVE_MPI_EXT_CUDA) && OMPI_HAVE_MPI_EXT_CUDA
  if (gpu == backend::Kind::cuda) return MPIX_Query_cuda_support() != 0;
#endif
#if defined(OMPI_HAVE_MPI_EXT_ROCM) && OMPI_HAVE_MPI_EXT_ROCM
  if (gpu == backend::Kind::hip) return MPIX_Query_rocm_support() != 0;
#endif
#if defined(MPIX_GPU_SUPPORT_CUDA) && defined(MPIX_GPU_SUPPORT_HIP) && defined(MPIX_GPU_SUPPORT_ZE)
  const int type = gpu == backend::Kind::cuda  ? MPIX_GPU_SUPPORT_CUDA
                   : gpu == backend::Kind::hip ? MPIX_GPU_SUPPORT_HIP
                                               : MPIX_GPU_SUPPORT_ZE;
  int is_supported = 0;
  return MPIX_GPU_query_support(type, &is_supported) == MPI_SUCCESS && is_supported != 0;
#else
  return false;
#endif
}

}  // namespace

bool shows_gpu_support(const MpiEvidence& evidence, backend::Kind gpu) {
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  if (has(evidence.version, "CRAY MPICH")) {
    return evidence.cray_enabled && has(evidence.libraries, "/libmpi_gtl_");
  }
  // Open MPI answers for itself alone. UCX, which may carry its messages, needs a module for the
  // GPU.
  if (has(evidence.version, "Open MPI") && has(evidence.libraries, "/libucp.")) {
    const char* needed = gpu == backend::Kind::cuda ? "/libuct_cuda." : "/libuct_rocm.";
    if (!has(evidence.libraries, needed)) return false;
  }
  return evidence.claims_gpu;
}

bool mpi_takes_gpu_memory(backend::Kind gpu) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  std::ostringstream libraries;
  libraries << std::ifstream("/proc/self/maps").rdbuf();
  const char* cray = std::getenv("MPICH_GPU_SUPPORT_ENABLED");
  return shows_gpu_support({.version = version.data(),
                            .libraries = libraries.str(),
                            .claims_gpu = mpi_claims_gpu(gpu),
                            .cray_enabled = cray != nullptr && std::string_view(cray) == "1"},
                           gpu);
}

}  // namespace fusestep::detail
