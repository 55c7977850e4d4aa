// SPDX-License-Identifier: Apache-2.0
// Recovers a cube's conductivity from its temperatures, with adjoint gradients and bounded L-BFGS
// in fp64. Each rank owns a block of the cube. A run can stop, and resume on any number of ranks.
#include "common/ranks.hpp"
#include "inverse_problem/heat.hpp"
#include "inverse_problem/picture.hpp"

#include <fusestep/fusestep.hpp>

#include <CLI/CLI.hpp>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace example {
namespace {

constexpr double lowest = 0.25;
constexpr double highest = Heat::largest_conductivity;
constexpr int most_evaluations = 300;
constexpr double tolerance = 1e-5;

/// The field to recover has one conducting and one insulating body. At their centres the
/// conductivity reaches the upper and the lower bound.
double true_conductivity(double x, double y, double z) {
  const auto body = [&](double x0, double y0) {
    return std::exp(-30 * (std::pow(x - x0, 2) + std::pow(y - y0, 2) + std::pow(z - 0.5, 2)));
  };
  return std::clamp(1 + 1.5 * body(0.3, 0.35) - 1.2 * body(0.7, 0.65), lowest, highest);
}

/// Whether a point lies in the borehole through the cube's middle, where the conductivity is known.
bool is_known(double x, double y) { return std::hypot(x - 0.5, y - 0.5) < 0.05; }

int recover(const Ranks& /*ranks*/, int argc, char** argv) {
  std::string folder, picture;
  int stop_at = most_evaluations;
  CLI::App app("Recovers a cube's conductivity. Fails unless it finds the true field.");
  app.add_option("--checkpoint", folder, "Resume from this folder, and save there at the end");
  app.add_option("--stop-at", stop_at, "Stop after so many evaluations")
      ->check(CLI::Range(0, most_evaluations));
  app.add_option("--picture", picture, "Draw a slice of the true and the recovered field as SVG");
  CLI11_PARSE(app, argc, argv);

  const Grid grid;
  const Heat heat(grid);
  const Field truth = grid.field(true_conductivity);
  const History measured = heat.simulate(truth);
  const Field conductivity = grid.field(
      [](double x, double y, double z) { return is_known(x, y) ? true_conductivity(x, y, z) : 1; });
  const Field mask = grid.field([](double x, double y, double) { return is_known(x, y) ? 0 : 1; });
  const Field gradient = grid.zeros();

  // The bounds keep every iterate physical, and the simulation stable.
  fusestep::Group material("material", fusestep::Lbfgs{.max_evaluations = most_evaluations},
                           {.lower_bound = lowest, .upper_bound = highest});
  // The Piece says where this rank's block lies in the cube, so that the ranks save and load one
  // global array.
  const fusestep::Piece block{.global_shape = {Grid::side, Grid::side, Grid::side},
                              .offsets = {grid.offsets().begin(), grid.offsets().end()}};
  material.add("conductivity", grid.interior(conductivity), grid.interior(gradient),
               {.piece = block, .step_factor = grid.interior(mask)});
  fusestep::Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {material}, {},
                                fusestep::Sharding{.comm = grid.comm()});
  if (!folder.empty()) fusestep::load(optimizer, fusestep::Folder{folder});

  const auto error = [&] {
    return std::sqrt(grid.squared_distance(conductivity, truth) / std::pow(Grid::side, 3));
  };
  const auto evaluations = [&] { return static_cast<int>(optimizer.report().evaluations); };
  if (grid.is_root()) {
    const auto [x, y, z] = grid.blocks();
    std::printf("%d x %d x %d blocks, from evaluation %d\n", x, y, z, evaluations());
  }
  while (!optimizer.report().finished && evaluations() < stop_at) {
    const History simulated = heat.simulate(conductivity);
    const double misfit = heat.misfit(simulated, measured);  // the whole, on every rank
    if (evaluations() % 20 == 0) {
      const double distance = error();
      if (grid.is_root())
        std::printf("evaluation %3d  misfit %.3e  error %.3e\n", evaluations(), misfit, distance);
    }
    heat.misfit_gradient(conductivity, simulated, measured, gradient);
    optimizer.step({.loss = misfit});
  }
  if (!folder.empty()) fusestep::save(optimizer, fusestep::Folder{folder});

  const double last = error();
  const std::vector<Panel> panels{{"true", grid.slice(truth, Grid::side / 2)},
                                  {"recovered in " + std::to_string(evaluations()) + " evaluations",
                                   grid.slice(conductivity, Grid::side / 2)}};
  if (grid.is_root()) {
    std::printf("root-mean-square error of the conductivity: %.3e after %d evaluations\n", last,
                evaluations());
    if (!picture.empty()) draw(picture, Grid::side, panels);
  }
  return !optimizer.report().finished || last < tolerance ? 0 : 1;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::run(argc, argv, example::recover); }
