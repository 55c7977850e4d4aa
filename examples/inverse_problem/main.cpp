// SPDX-License-Identifier: Apache-2.0
// Recovers a plate's conductivity from its temperatures, with adjoint gradients and bounded Adam in
// fp64. Under mpiexec each rank owns a strip of the plate. Fails unless it finds the true field.
#include "common/optimizer.hpp"
#include "inverse_problem/plate.hpp"

#include <fusestep/fusestep.hpp>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace example {
namespace {

constexpr double lowest = 0.25;
constexpr double highest = Plate::largest_conductivity;
constexpr int iterations = 300;
constexpr double tolerance = 1e-5;

/// A conducting and an insulating patch, whose cores lie on the bounds.
double true_conductivity(double x, double y) {
  const auto patch = [&](double x0, double y0) {
    return std::exp(-30 * ((x - x0) * (x - x0) + (y - y0) * (y - y0)));
  };
  return std::clamp(1 + 1.5 * patch(0.3, 0.35) - 1.2 * patch(0.7, 0.65), lowest, highest);
}

int recover(const Ranks& ranks, int /*argc*/, char** /*argv*/) {
  const Plate plate(ranks);
  const Field truth = plate.field(true_conductivity);
  const History measured = plate.simulate(truth);
  const Field conductivity = plate.field([](double, double) { return 1.0; });
  const Field gradient = plate.field([](double, double) { return 0.0; });

  // The bounds keep every iterate physical, and the simulation stable.
  fusestep::Group material(
      "material", fusestep::Adam{.lr = 0.1, .beta2 = 0.99},
      {.schedule = {.decay = fusestep::Decay::cosine, .total_steps = iterations},
       .lower_bound = lowest,
       .upper_bound = highest});
  // The ranks declare their strips, so that the clip is by the norm over the whole plate.
  const fusestep::Piece strip{.global_shape = {Plate::side, Plate::side},
                              .offset = plate.rows().begin};
  material.add("conductivity", plate.interior(conductivity), plate.interior(gradient),
               {.piece = strip});
  fusestep::Optimizer optimizer = make_optimizer(ranks, {material}, {.clip_norm = 1.0});

  const auto error = [&] {
    return std::sqrt(plate.squared_distance(conductivity, truth)) / Plate::side;
  };
  for (int iteration = 0; iteration < iterations; ++iteration) {
    const History simulated = plate.simulate(conductivity);
    if (iteration % 50 == 0) {
      const double misfit = plate.misfit(simulated, measured), distance = error();
      if (ranks.rank == 0) {
        std::printf("iteration %3d  misfit %.3e  error %.3e\n", iteration, misfit, distance);
      }
    }
    plate.misfit_gradient(conductivity, simulated, measured, gradient);
    optimizer.step();
  }

  const double last = error();
  if (ranks.rank == 0) {
    std::printf("root-mean-square error of the conductivity: %.3e (must be below %g)\n", last,
                tolerance);
  }
  return last < tolerance ? 0 : 1;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::run(argc, argv, example::recover); }
