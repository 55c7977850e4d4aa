// SPDX-License-Identifier: Apache-2.0
// Part 4 of docs/tutorial-kokkos.md: the fit resumes from a checkpoint, on any number of ranks.
#include "problem.hpp"

#include <fusestep/fusestep.hpp>

#include <mpi.h>

#include <cstdlib>

namespace {

void fit(int rank, int ranks, long last_step) {
  const Vector w("w", terms), dw("dw", terms);

  fusestep::Group series("series", fusestep::Adam{.lr = 0.02});
  series.add("w", w, dw);
  fusestep::Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {series}, {},
                                fusestep::Sharding{.comm = MPI_COMM_WORLD});

  const fusestep::Folder folder{.path = "fit-checkpoints", .keep = 2};
  fusestep::load(optimizer, folder);

  for (long step = optimizer.report().steps + 1; step <= last_step; ++step) {
    compute_gradient(w, dw, rank, ranks);
    optimizer.step();
    if (rank == 0) print_loss(step, w);
    if (step % 10 == 0) fusestep::save(optimizer, folder);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0, ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  Kokkos::initialize(argc, argv);
  fit(rank, ranks, argc > 1 ? std::strtol(argv[1], nullptr, 10) : 40);
  Kokkos::finalize();
  MPI_Finalize();
}
