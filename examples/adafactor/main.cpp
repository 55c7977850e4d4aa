// SPDX-License-Identifier: Apache-2.0
// fusestep-adafactor FOLDER STEPS: fits a matrix with a rule that keeps state for rows and columns.
// It saves a checkpoint in the folder, and resumes from there on any number of ranks.
#include "adafactor/adafactor.hpp"
#include "common/optimizer.hpp"

#include <fusestep/fusestep.hpp>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace example {
namespace {

constexpr int rows = 150;
constexpr int columns = 200;
using Matrix = Kokkos::View<float**>;

KOKKOS_INLINE_FUNCTION float measured(int i, int j) {
  return static_cast<float>((7 * i + 3 * j) % 100) / 100;
}

/// Each rank has the measurements of some of the rows.
struct MisfitGradient {
  Matrix fit, gradient;
  KOKKOS_FUNCTION void operator()(int i) const {
    for (int j = 0; j < columns; ++j) gradient(i, j) = 2 * (fit(i, j) - measured(i, j));
  }
};

int train(const Ranks& ranks, int argc, char** argv) {
  if (argc != 3) throw std::invalid_argument("expected a folder and a number of steps");
  const fusestep::Folder folder{.path = argv[1]};
  const std::int64_t steps = std::stoll(argv[2]);
  const Matrix fit("fit", rows, columns), gradient("gradient", rows, columns);
  Kokkos::deep_copy(fit, 0.5F);

  fusestep::Group matrix("matrix", Adafactor{.lr = 0.05},
                         {.schedule = {.decay = fusestep::Decay::cosine, .total_steps = 200}});
  matrix.add("fit", fit, gradient);
  fusestep::Optimizer optimizer = make_optimizer(ranks, {matrix}, {});

  const bool resumed = fusestep::load(optimizer, folder).loaded;
  const std::int64_t first_step = optimizer.report().steps;
  if (resumed && ranks.rank == 0) std::printf("resumed at step %d\n", static_cast<int>(first_step));

  const Range own = Range{.end = rows}.part(ranks.rank, ranks.count);
  for (std::int64_t step = first_step; step < steps; ++step) {
    Kokkos::parallel_for(Kokkos::RangePolicy<>(own.begin, own.end), MisfitGradient{fit, gradient});
    optimizer.step();
  }
  fusestep::save(optimizer, folder);

  const auto result = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), fit);
  double loss = 0;
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j)
      loss += Kokkos::pow(double{result(i, j) - measured(i, j)}, 2) / (rows * columns);
  }
  if (ranks.rank == 0) std::printf("loss %.17g\n", loss);
  return 0;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::run(argc, argv, example::train); }
