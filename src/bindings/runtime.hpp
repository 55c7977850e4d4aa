// SPDX-License-Identifier: Apache-2.0
#pragma once

// What a caller outside C++ cannot supply itself: a running Kokkos, an execution space, a
// communicator, and the memory space of an array.

#include <fusestep/fusestep.hpp>

#if FUSESTEP_HAS_MPI
#include "exchange/communicator.hpp"
#endif

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace fusestep::detail {

/// A request for a part that this build leaves out.
class Unsupported : public Error {
 public:
  Unsupported(const std::string& what, const std::string& part)
      : Error(what + " needs " + part + ", which this build of FuseStep lacks; rebuild with it") {}
};

/// Starts Kokkos if nobody has. It is never finalised, as optimizers may live until the process
/// ends. No thread count is given: that would also change PyTorch's, through the shared OpenMP.
inline void start_kokkos(std::optional<int> gpu = {}) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Kokkos::is_finalized()) throw Error("Kokkos has been finalised, expected it running");
  if (Kokkos::is_initialized()) return;
  Kokkos::InitializationSettings settings;
  settings.set_disable_warnings(true);
  if (gpu) settings.set_device_id(*gpu);
  Kokkos::initialize(settings);
}

inline Execution execution_of(bool on_device) {
  if (on_device) return Kokkos::DefaultExecutionSpace();
  return Kokkos::DefaultHostExecutionSpace();
}

/// The default execution space, enqueueing on a CUDA or HIP stream.
inline Execution execution_of_stream([[maybe_unused]] std::uintptr_t stream) {
#if defined(KOKKOS_ENABLE_CUDA) || defined(KOKKOS_ENABLE_HIP)
  using Space = Kokkos::DefaultExecutionSpace;
#ifdef KOKKOS_ENABLE_CUDA
  using Stream = cudaStream_t;
#else
  using Stream = hipStream_t;
#endif
  // An instance is costly to make, and must not be destroyed after the GPU's runtime.
  static auto* const instances = new std::map<std::uintptr_t, Space>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return instances->try_emplace(stream, reinterpret_cast<Stream>(stream)).first->second;
#else
  throw Unsupported("a stream", "a CUDA or HIP Kokkos");
#endif
}

/// A record of an array in the default execution space's memory, or in the host's.
inline ViewRecord record_in(bool device_memory) {
  const auto in = []<class Memory>(Memory) {
    return ViewRecord{
        .given = true,
        .host_reaches =
            Kokkos::SpaceAccessibility<Kokkos::DefaultHostExecutionSpace, Memory>::accessible,
        .device_reaches =
            Kokkos::SpaceAccessibility<Kokkos::DefaultExecutionSpace, Memory>::accessible,
        .space = Memory::name()};
  };
  return device_memory ? in(Kokkos::DefaultExecutionSpace::memory_space())
                       : in(Kokkos::HostSpace());
}

#if FUSESTEP_HAS_MPI
/// Every language names a communicator by its Fortran handle, which is a plain integer.
inline MPI_Comm communicator_of(std::int64_t handle) {
  check_mpi_is_running();
  const auto narrow = static_cast<MPI_Fint>(handle);
  MPI_Comm comm = handle == -1 || narrow != handle ? MPI_Comm{} : MPI_Comm_f2c(narrow);
  if (comm == MPI_Comm{}) {
    throw Error("sharding: comm is " + std::to_string(handle) +
                ", expected the Fortran handle of a communicator");
  }
  return comm;
}
#endif

}  // namespace fusestep::detail
