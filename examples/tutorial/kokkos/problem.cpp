// SPDX-License-Identifier: Apache-2.0
#include "problem.hpp"

#include <cstdio>

namespace {

constexpr int samples = 840;  // up to eight ranks get equal shares

KOKKOS_FUNCTION double place_of(int sample) {
  return Kokkos::numbers::pi * (sample + 0.5) / samples;
}

KOKKOS_FUNCTION double error_at(double x, const Vector& w) {
  double series = 0;
  for (int k = 0; k < terms; ++k) series += w(k) * Kokkos::cos(k * x);
  return series - Kokkos::exp(-x);
}

struct Gradient {
  Vector w, dw;
  int rank, ranks;

  KOKKOS_FUNCTION void operator()(int k) const {
    double sum = 0;
    for (int sample = rank; sample < samples; sample += ranks) {
      const double x = place_of(sample);
      sum += 2 * error_at(x, w) * Kokkos::cos(k * x);
    }
    dw(k) = sum * ranks / samples;
  }
};

struct Loss {
  Vector w;

  KOKKOS_FUNCTION void operator()(int sample, double& sum) const {
    const double error = error_at(place_of(sample), w);
    sum += error * error / samples;
  }
};

}  // namespace

void compute_gradient(const Vector& w, const Vector& dw, int rank, int ranks) {
  Kokkos::parallel_for("gradient", terms, Gradient{w, dw, rank, ranks});
}

void print_loss(long step, const Vector& w) {
  if (step % 10 != 0) return;
  double loss = 0;
  Kokkos::parallel_reduce("loss", samples, Loss{w}, loss);
  std::printf("step %ld: loss %.4e\n", step, loss);
}
