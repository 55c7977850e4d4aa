// SPDX-License-Identifier: Apache-2.0
// Part 3 of docs/tutorial-kokkos.md: several ranks share the samples and the optimizer's state.
#include "problem.hpp"

#include <fusestep/fusestep.hpp>

#include <mpi.h>

namespace {

void fit(int rank, int ranks) {
  const Vector w("w", terms), dw("dw", terms);

  fusestep::Group series("series", fusestep::Adam{.lr = 0.02});
  series.add("w", w, dw);
  fusestep::Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {series}, {},
                                fusestep::Sharding{.comm = MPI_COMM_WORLD});

  for (int step = 1; step <= 40; ++step) {
    compute_gradient(w, dw, rank, ranks);
    optimizer.step();
    if (rank == 0) print_loss(step, w);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0, ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  Kokkos::initialize(argc, argv);
  fit(rank, ranks);
  Kokkos::finalize();
  MPI_Finalize();
}
