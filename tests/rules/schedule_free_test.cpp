// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

Values swapped_in(Rig& rig, const std::string& tensor) {
  rig.optimizer.swap_averages();
  Values average = rig.weights(tensor);
  rig.optimizer.swap_averages();
  return average;
}

TEST_CASE("ScheduleFree evaluates the mean of z, and then trains on to the bit", "[rules]") {
  const Tuned tuned({.chunk_size = 256, .gpu_walk_team = GENERATE(from_range(walks()))});
  const Precision precision = GENERATE(from_range(all_precisions()));
  CAPTURE(precision.name);
  Random random(1);
  const Problem problem{{random_group(random, "w", ScheduleFree{.lr = 0.1}, precision, {600})}};
  Rig rig(problem);
  Rig undisturbed(problem);
  CHECK(swapped_in(rig, "w.0") == undisturbed.weights("w.0"));
  constexpr int steps = 4;
  Values mean(600);
  for (int step = 0; step < steps; ++step) {
    const Gradients gradients = random_gradients(random, problem);
    for (Rig* each : {&rig, &undisturbed}) each->step(gradients);
    std::ranges::transform(mean, rig.rule_state("w.0", "z"), mean.begin(),
                           [](double sum, double z) { return sum + z / steps; });
    std::ignore = swapped_in(rig, "w.0");
  }
  // Without a master, each step rounds the weight.
  const bool has_master =
      precision.master == Master::float32 || precision.master == Master::remainder;
  const double distance =
      (bytes_of(precision.type) == 2 && has_master ? 1 : 2 * steps) * spacing(precision.type, 1);
  CHECK(within(swapped_in(rig, "w.0"), mean, Values(600, distance)));
  CHECK(same_bits(rig.readout(), undisturbed.readout()));
  CHECK(near(rig.rule_state("w.0", "weight_sum"), {steps * 0.01}, 1e-14));
}

TEST_CASE("Frozen cells and bounds hold for all of ScheduleFree's sequences", "[rules]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const Type type = GENERATE(Type::fp32, Type::fp64, Type::bf16);
  // The cells are: free, frozen outside the bounds, bounded by the group, and by their own bound.
  const Values start{0, 7, 0.25, -0.125};
  const TensorOptions limits{
      .lower_bound = Array(type, {-infinity, -infinity, -infinity, -0.25}).view(),
      .step_factor = Array(state_type(type), {0.5, 0, 1, 1}).view()};
  Problem problem =
      one_group(ScheduleFree{.lr = 0.125, .eps = 0}, {{"w", start, type, false, limits}});
  problem.groups[0].options.upper_bound = 0.5;
  Rig rig(problem);
  for (int step = 0; step < 12; ++step) {
    rig.step({{"w", {1, 1, -1, 1}}});
    for (const Values& point : {rig.weights("w"), rig.rule_state("w", "z"), swapped_in(rig, "w")}) {
      CHECK(point[1] == 7);
      CHECK(point[2] <= 0.5);
      CHECK(point[3] >= -0.25);
    }
  }
  // Each step moves z by the rate, until it meets a bound.
  CHECK(near(rig.rule_state("w", "z"), {-0.75, 7, 0.5, -0.25}));
  CHECK(near(swapped_in(rig, "w"),
             round_to(type, {-0.0625 * 6.5, 7, (0.375 + 11 * 0.5) / 12, -0.25})));
}

TEST_CASE("ScheduleFree keeps infinite weights, and survives a rate of 0", "[rules]") {
  const Values start{-infinity, 1};
  Rig rig(one_group(ScheduleFree{.lr = 0, .weight_decay = 0.1}, {{"w", start}}));
  rig.step({{"w", {1, 1}}});
  CHECK(rig.weights("w") == start);
  CHECK(swapped_in(rig, "w") == start);
  rig.optimizer.set_learning_rate("group", 0.5);
  rig.optimizer.step();
  CHECK(near(swapped_in(rig, "w"), {-infinity, 1 - 0.5 * 1.1}));
}

TEST_CASE("ScheduleFree's average stays the mean of z when beta1 changes", "[rules]") {
  Rig rig(one_group(ScheduleFree{.lr = 0.125, .eps = 0}, {{"w", {0}, Type::fp64}}));
  for (int step = 1; step <= 6; ++step) {
    rig.step({{"w", {1}}});
    rig.optimizer.set_rule("group", ScheduleFree{.lr = 0.125, .beta1 = 0.1 * step, .eps = 0});
    CHECK(near(swapped_in(rig, "w"), {-0.125 * (step + 1) / 2}, 1e-13));
  }
}

TEST_CASE("ScheduleFree starts anew from weights that are masked or unmasked", "[rules]") {
  Rig rig(one_group(ScheduleFree{.lr = 0.125}, {{"w", {5, 5}}}));
  rig.step({{"w", {0, 0}}});
  for (const Values& edited : {Values{-infinity, 5}, Values{2, 5}}) {
    rig.optimizer.write_state("w", State::master, Array(Type::fp32, edited).view());
    CHECK(swapped_in(rig, "w") == edited);
    rig.step({{"w", {0, 0}}});
    CHECK(rig.weights("w") == edited);
  }
}

TEST_CASE("ScheduleFree refuses what would make its average wrong", "[rules]") {
  Problem rounded = one_group(ScheduleFree{}, {{"w", {1}, Type::bf16}});
  rounded.groups[0].options.master = Master::none;
  CHECK(refused([&] { Rig{rounded}; }, {"master is none"}));
  Rig rig(one_group(ScheduleFree{}, {{"w", {1}}}));
  CHECK(refused(
      [&] {
        rig.optimizer.write_state("w", State::second_moment, Array(Type::fp32, Values{-1}).view());
      },
      {"second_moment", "negative"}));
  CHECK(refused([] { Rig(one_group(ScheduleFree{.beta1 = 0}, {})); }, {"beta1 is 0", "(0, 1)"}));
  Problem problem = one_group(ScheduleFree{}, {});
  problem.groups[0].options.average = Average{};
  CHECK(refused([&] { Rig{problem}; }, {"average", "schedule_free"}));
}

}  // namespace
}  // namespace fusestep::test
