// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/fixtures.hpp"
#include "support/ranks.hpp"
#include "support/tuned.hpp"

#include <exception>

namespace fusestep::test {

/// Rank 0's folder, and chunks and domains so small that tensors are really cut.
struct Shared {
  Shared() {
    MPI_Bcast(folder.data(), static_cast<int>(folder.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
    path = folder + "/run.h5";
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() {
    if (std::uncaught_exceptions() == 0) MPI_Barrier(MPI_COMM_WORLD);  // before the folder goes
  }

  Scratch own;
  std::string folder = own.path();
  std::string path;
  Tuned blocks{{.chunk_size = 4}};
  TunedFiles domains{{.domain = 61}};
  Problem problem = small_problem(busy_options());
};

/// Runs `work` on the first `ranks` ranks, while the others wait.
inline void on_first(int ranks, const std::function<void(MPI_Comm)>& work) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() < ranks ? 0 : MPI_UNDEFINED, 0, &comm);
  if (comm != MPI_COMM_NULL) {
    work(comm);
    MPI_Comm_free(&comm);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace fusestep::test
