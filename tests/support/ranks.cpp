// SPDX-License-Identifier: Apache-2.0
#include "support/ranks.hpp"

#include "backend/runtime.hpp"
#include "comm/gpu_support.hpp"
#include "support/rig.hpp"
#include "support/tools.hpp"

#include <utility>

namespace fusestep::test {
namespace {

template <class Sequence>
Sequence of_rank_zero(Sequence sequence, MPI_Datatype type) {
  auto size = static_cast<int>(sequence.size());
  MPI_Bcast(&size, 1, MPI_INT, 0, MPI_COMM_WORLD);
  sequence.resize(size);
  MPI_Bcast(sequence.data(), size, type, 0, MPI_COMM_WORLD);
  return sequence;
}

}  // namespace

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

bool mpi_must_stage() {
  if (detail::backend::runs_on_cpu(Kokkos::DefaultExecutionSpace())) {
    return device_memory_is_poisoned();
  }
  return !detail::mpi_takes_gpu_memory(detail::backend::kind);
}

Sharding on_world(Sharding sharding) {
  if (sharding.comm == MPI_COMM_NULL) sharding.comm = MPI_COMM_WORLD;
  if (sharding.transport == Transport::automatic) sharding.transport = Transport::tree;
  if (mpi_must_stage()) {
    sharding.gpu_aware_mpi = false;
  } else if (detail::backend::has_device && !sharding.gpu_aware_mpi) {
    // MPI can reach the memory of a device that runs on a CPU, but the library cannot tell.
    sharding.gpu_aware_mpi = true;
  }
  return sharding;
}

Rig::Rig(const Problem& problem, const Sharding& sharding)
    : Rig(Model(problem), problem.options, sharding) {}

Rig::Rig(Model model, const Options& options, const Sharding& sharding)
    : Model(std::move(model)),
      optimizer(Kokkos::DefaultExecutionSpace(), groups, options, on_world(sharding)) {}

Verdict same_on_all_ranks(const Values& values) {
  return same_bits(values, of_rank_zero(values, MPI_DOUBLE));
}

Verdict refused_on_all_ranks(const std::function<void()>& action,
                             const std::vector<std::string>& words) {
  const std::string error = error_of(action);
  const std::string first = of_rank_zero(error, MPI_CHAR);
  if (error != first) return {"\"" + error + "\", but on rank 0 \"" + first + "\""};
  return mentions(error, words);
}

}  // namespace fusestep::test
