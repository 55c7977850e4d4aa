// SPDX-License-Identifier: Apache-2.0
// Minimises the sum of (w - 3)^2 with Adam.
#include <fusestep/fusestep.hpp>

#include <cstdio>

struct Gradient {
  Kokkos::View<float*> w, dw;
  KOKKOS_FUNCTION void operator()(int i) const { dw(i) = 2 * (w(i) - 3); }
};

int main(int argc, char** argv) {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  const Kokkos::View<float*> w("w", 1000), dw("dw", 1000);

  fusestep::Group weights("weights", fusestep::Adam{.lr = 0.1});
  weights.add("w", w, dw);
  fusestep::Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {weights}, {.clip_norm = 100.0});

  for (int step = 0; step < 300; ++step) {
    Kokkos::parallel_for(w.size(), Gradient{w, dw});
    optimizer.step();
  }

  float first = 0;
  Kokkos::deep_copy(first, Kokkos::subview(w, 0));
  std::printf("w = %.3f\n", first);  // w = 3.000
}
