// SPDX-License-Identifier: Apache-2.0
// Part 1 of docs/tutorial-kokkos.md: Adam, written by hand.
#include "problem.hpp"

struct AdamByHand {
  Vector w, dw, m, v;
  int step;

  KOKKOS_FUNCTION void operator()(int i) const {
    m(i) = 0.9 * m(i) + 0.1 * dw(i);
    v(i) = 0.999 * v(i) + 0.001 * dw(i) * dw(i);
    const double mean = m(i) / (1 - Kokkos::pow(0.9, step));
    const double square = v(i) / (1 - Kokkos::pow(0.999, step));
    w(i) -= 0.02 * mean / (Kokkos::sqrt(square) + 1e-8);
  }
};

int main(int argc, char** argv) {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  const Vector w("w", terms), dw("dw", terms), m("m", terms), v("v", terms);

  for (int step = 1; step <= 40; ++step) {
    compute_gradient(w, dw);
    Kokkos::parallel_for("adam", terms, AdamByHand{w, dw, m, v, step});
    print_loss(step, w);
  }
}
