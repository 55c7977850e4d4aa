// SPDX-License-Identifier: Apache-2.0
#include "comm/gpu_support.hpp"

#include <mpi.h>
#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <cstdlib>
#include <string_view>

namespace fusestep::detail {

#ifdef OPEN_MPI

bool mpi_takes_gpu_memory([[maybe_unused]] backend::Kind gpu, Transport transport) {
  if (transport == Transport::collectives) return false;  // its non-blocking ones need host memory
#if defined(OMPI_HAVE_MPI_EXT_CUDA) && OMPI_HAVE_MPI_EXT_CUDA
  if (gpu == backend::Kind::cuda) return MPIX_Query_cuda_support() != 0;
#endif
#if defined(OMPI_HAVE_MPI_EXT_ROCM) && OMPI_HAVE_MPI_EXT_ROCM
  if (gpu == backend::Kind::hip) return MPIX_Query_rocm_support() != 0;
#endif
  return false;
}

#else

bool mpi_takes_gpu_memory([[maybe_unused]] backend::Kind gpu, Transport /*transport*/) {
  // Cray's MPICH, which can be linked with or without its GPU transport, is told by this variable.
  if (const char* cray_support = std::getenv("MPICH_GPU_SUPPORT_ENABLED")) {
    return std::string_view(cray_support) == "1";
  }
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

#endif

}  // namespace fusestep::detail
