// SPDX-License-Identifier: Apache-2.0
#include "common/ranks.hpp"

#include <fusestep/config.hpp>

#include <Kokkos_Core.hpp>
#if FUSESTEP_HAS_MPI
#include <mpi.h>
#endif

#include <cstdio>
#include <exception>

namespace example {
namespace {

#if FUSESTEP_HAS_MPI
Ranks start(int& argc, char**& argv) {
  Ranks ranks;
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  ranks.allows_threads = granted == MPI_THREAD_MULTIPLE;
  MPI_Comm_rank(MPI_COMM_WORLD, &ranks.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks.count);
  return ranks;
}
void stop() { MPI_Finalize(); }
void abort_all() { MPI_Abort(MPI_COMM_WORLD, 1); }
#else
Ranks start(int&, char**&) { return {}; }
void stop() {}
void abort_all() {}
#endif

}  // namespace

#if FUSESTEP_HAS_MPI
double Ranks::sum(double value) const {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return value;
}
#else
double Ranks::sum(double value) const { return value; }
#endif

int run(int argc, char** argv, const std::function<int(const Ranks&, int, char**)>& program) {
  const Ranks ranks = start(argc, argv);
  int status = 1;
  try {
    const Kokkos::ScopeGuard kokkos;  // given the arguments, it would bury our --help under its own
    status = program(ranks, argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    if (ranks.count > 1) abort_all();  // the others may be waiting for this rank
  }
  stop();
  return status;
}

}  // namespace example
