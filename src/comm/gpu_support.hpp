// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend/backend.hpp"

#include <fusestep/options.hpp>

namespace fusestep::detail {

/// Asks the running MPI library whether it accepts GPU memory. A library that cannot be asked is
/// assumed to need host memory.
bool mpi_takes_gpu_memory(backend::Kind gpu, Transport transport);

}  // namespace fusestep::detail
