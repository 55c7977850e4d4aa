// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend/backend.hpp"

#include <string>

namespace fusestep::detail {

/// What a process can find out about its MPI library.
struct MpiEvidence {
  std::string version{};      ///< from MPI_Get_library_version
  std::string libraries{};    ///< text that holds the path of each loaded library
  bool claims_gpu = false;    ///< the library's own answer, or false if it cannot be asked
  bool cray_enabled = false;  ///< MPICH_GPU_SUPPORT_ENABLED is 1
};

bool shows_gpu_support(const MpiEvidence& evidence, backend::Kind gpu);

/// Whether the running MPI library accepts GPU memory. In doubt the answer is no, since a copy
/// through the host only costs time, and a wrong yes crashes.
bool mpi_takes_gpu_memory(backend::Kind gpu);

}  // namespace fusestep::detail
