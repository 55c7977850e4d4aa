// SPDX-License-Identifier: Apache-2.0
// fusestep-ademamix FOLDER STEPS: fits a curve with a rule of its own. It saves a checkpoint in the
// folder, and resumes from there on any number of ranks.
#include "ademamix/ademamix.hpp"
#include "common/optimizer.hpp"

#include <fusestep/fusestep.hpp>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace example {
namespace {

constexpr int points = 30'000;

KOKKOS_INLINE_FUNCTION float measured(int i) { return static_cast<float>(i % 100) / 100; }

/// Each rank has the measurements of some of the points.
struct MisfitGradient {
  Kokkos::View<float*> fit, gradient;
  KOKKOS_FUNCTION void operator()(int i) const { gradient(i) = 2 * (fit(i) - measured(i)); }
};

int train(const Ranks& ranks, int argc, char** argv) {
  if (argc != 3) throw std::invalid_argument("expected a folder and a number of steps");
  const fusestep::Folder folder{.path = argv[1]};
  const std::int64_t steps = std::stoll(argv[2]);
  const Kokkos::View<float*> fit("fit", points), gradient("gradient", points);

  fusestep::Group curve("curve", AdEMAMix{.lr = 0.1, .beta1 = 0.8, .beta3 = 0.95, .alpha = 0.5},
                        {.schedule = {.decay = fusestep::Decay::linear,
                                      .warmup_steps = 10,
                                      .total_steps = 200,
                                      .stable_steps = 140}});
  curve.add("fit", fit, gradient);
  fusestep::Optimizer optimizer = make_optimizer(ranks, {curve}, {.clip_norm = 100.0});

  const bool resumed = fusestep::load(optimizer, folder).loaded;
  const std::int64_t first_step = optimizer.report().steps;
  if (resumed && ranks.rank == 0) std::printf("resumed at step %d\n", static_cast<int>(first_step));

  const Range own = Range{.end = points}.part(ranks.rank, ranks.count);
  for (std::int64_t step = first_step; step < steps; ++step) {
    Kokkos::parallel_for(Kokkos::RangePolicy<>(own.begin, own.end), MisfitGradient{fit, gradient});
    optimizer.step();
  }
  fusestep::save(optimizer, folder);

  const auto result = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), fit);
  double loss = 0;
  for (int i = 0; i < points; ++i) loss += Kokkos::pow(double{result(i) - measured(i)}, 2) / points;
  if (ranks.rank == 0) std::printf("loss %.17g\n", loss);
  return 0;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::run(argc, argv, example::train); }
