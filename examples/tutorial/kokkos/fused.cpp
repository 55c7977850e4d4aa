// SPDX-License-Identifier: Apache-2.0
// Part 2 of docs/tutorial-kokkos.md: FuseStep makes the update.
#include "problem.hpp"

#include <fusestep/fusestep.hpp>

int main(int argc, char** argv) {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  const Vector w("w", terms), dw("dw", terms);

  fusestep::Group series("series", fusestep::Adam{.lr = 0.02});
  series.add("w", w, dw);
  fusestep::Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {series});

  for (int step = 1; step <= 40; ++step) {
    compute_gradient(w, dw);
    optimizer.step();
    print_loss(step, w);
  }
}
