// SPDX-License-Identifier: Apache-2.0
// Runs that cannot make progress end with an error, and sound ones go on.

#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <fusestep/config.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

/// Steps until one throws, and gives the number of those before it. `report` waits for the device.
int steps_before_error(Rig& rig, int most, std::string& error, const StepOptions& options = {}) {
  for (int done = 0; done < most; ++done) {
    error = error_of([&] { rig.optimizer.step(options); });
    if (!error.empty()) return done;
    std::ignore = rig.optimizer.report();
  }
  return most;
}

TEST_CASE("Fifty skips in a row are an error that names the tensor", "[step]") {
  const Options options = GENERATE(Options{.clip_norm = 1}, Options{.skip_non_finite = true},
                                   Options{.loss_scaling = LossScaling{.dynamic = false}});
  Rig rig(one_group(Sgd{.lr = 1}, {{"good", {1}}, {"bad", {1}}}, options));
  rig.load({{"good", {0}}, {"bad", {not_a_number}}});
  std::string error;
  CHECK(steps_before_error(rig, 100, error) == 50);
  CHECK(mentions(error, {"\"bad\"", "50 steps", "skipped"}));

  rig.step({{"good", {0}}, {"bad", {0}}});
  CHECK(rig.optimizer.report().applied);
}

TEST_CASE("Skips that lower a loss scale do not count until it is at its floor", "[step]") {
  Rig rig(one_group(Sgd{}, {{"w", {1}}},
                    {.loss_scaling = LossScaling{.initial = 0x1p60, .floor = 0x1p-20}}));
  rig.load({{"w", {infinity}}});
  std::string error;
  CHECK(steps_before_error(rig, 200, error) == 80 + 50);
}

TEST_CASE("Vetoes, a falling scale of one's own and occasional skips are no error", "[step]") {
  Rig rig(one_group(Sgd{}, {{"w", {1}}}, {.clip_norm = 1}));
  for (int step = 0; step < 120; ++step) rig.step({{"w", {step % 40 == 39 ? 1 : not_a_number}}});
  rig.load({{"w", {not_a_number}}});
  for (int step = 0; step < 60; ++step) {
    rig.optimizer.measure();
    rig.optimizer.apply({.veto = true});
  }
  for (int step = 0; step < 60; ++step) {
    rig.optimizer.step({.loss_scale = Array(Type::fp32, {std::ldexp(1, 30 - step)}).view()});
    CHECK_FALSE(rig.optimizer.report().applied);
  }
  CHECK(rig.optimizer.report().skips == 117 + 120);
}

TEST_CASE("A moment that becomes infinite makes its weight NaN, and no other", "[step]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const auto [rule, gradient] =
      GENERATE(table<Rule, double>({{Lion{.lr = 0.1}, infinity},
                                    {Adam{.lr = 0.1}, 1e21},
                                    {Adam{.lr = 0.1, .amsgrad = true}, 1e21}}));
  const Type type = GENERATE(Type::fp32, Type::bf16);
  Problem problem = one_group(rule, {{"w", Values(40, 1), type}});
  problem.groups[0].options.moments = GENERATE(Moments::full, Moments::bfloat16);
  Rig rig(problem);
  Values gradients(40, 1);
  gradients[0] = gradient;
  rig.step({{"w", gradients}});
  const Values weights = rig.weights("w");
  CHECK(std::isnan(weights[0]));
  CHECK(near({weights.begin() + 1, weights.end()}, Values(39, 0.9), 0.01));
}

TEST_CASE("Gradients that the default eps would swamp are an error in a run's first steps",
          "[step]") {
  const auto steps_with = [](const Adam& rule, double gradient, double first, std::string& error) {
    Rig rig(one_group(rule, {{"w", {1, 1}, Type::fp64}}));
    rig.step({{"w", {first, 0}}});
    rig.load({{"w", {gradient, 0}}});
    return 1 + steps_before_error(rig, 29, error);
  };
  std::string error;
  CHECK(steps_with({.lr = 0.1}, 1e-14, 1e-14, error) == 10);
  CHECK(mentions(error, {"eps", "\"group\"", "below 1e-10,"}));
  CHECK(steps_with({.lr = 0.1, .eps = 1e-20}, 1e-14, 1e-14, error) == 30);
  CHECK(steps_with({.lr = 0.1}, 1e-14, 1, error) == 30);  // it has converged
  CHECK(steps_with({.lr = 0.1}, 0, 0, error) == 30);
}

TEST_CASE("The error for tiny gradients gives each rule's limit as a round number", "[step]") {
  std::vector<std::pair<Rule, std::string>> limits{{Lamb{.weight_decay = 0.1}, "below 1e-08,"},
                                                   {ScheduleFree{}, "below 1e-10,"}};
  if (FUSESTEP_HAS_KOKKOS_KERNELS != 0) limits.emplace_back(Muon{}, "below 1e-13,");
  for (const auto& [rule, limit] : limits) {
    Rig rig(one_group(rule, {{.name = "w", .weights = Values(4, 1), .shape = {2, 2}}}));
    rig.load({{"w", Values(4, 1e-15)}});
    std::string error;
    CHECK(steps_before_error(rig, 30, error) == 10);
    CHECK(mentions(error, {limit}));
  }
}

TEST_CASE("Clipping gives the same step at any scale of the gradient", "[step]") {
  const double unit = std::ldexp(1, GENERATE(-100, -30, 0, 100));
  Rig rig(one_group(Sgd{.lr = 1 / unit}, {{"w", {0, 0}, Type::fp64}}, {.clip_norm = 10 * unit}));
  rig.step({{"w", {3 * unit, 4 * unit}}});
  CHECK(rig.weights("w") == Values{-3, -4});
  rig.step({{"w", {12 * unit, 16 * unit}}});
  CHECK(rig.weights("w") == Values{-9, -12});
  rig.step({{"w", {0, 0}}});
  CHECK(rig.weights("w") == Values{-9, -12});
}

TEST_CASE("A loss scale of one's own may change within a window", "[step]") {
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {0}}}, {.accumulation = {.calls = 3}}));
  for (const double scale : {1, 4, 2}) {
    rig.step({{"w", {scale}}}, {.loss_scale = Array(Type::fp32, {scale}).view()});
  }
  CHECK(rig.weights("w") == Values{-3});
}

TEST_CASE("Settings that contradict each other are refused, and unused ones are not", "[step]") {
  Problem problem = one_group(Sgd{}, {{"w", {1, 1}}});
  Schedule& schedule = problem.groups[0].options.schedule;
  schedule = {.total_steps = 100, .final_factor = 0.1};
  CHECK(refused([&] { Rig{problem}; }, {"final_factor", "decay"}));
  schedule = {.warmup_steps = 2, .total_steps = 100, .power = 2};

  const Array lower(Type::fp32, {0, 3});
  problem.groups[0].tensors[0].options = {.lower_bound = lower.view(),
                                          .upper_bound = Array(Type::fp32, {2, 2}).view()};
  Rig rig(problem);
  CHECK(refused([&] { rig.step({{"w", {1, 1}}}); }, {"\"w\"", "lower_bound", "upper_bound"}));
  CHECK(rig.weights("w") == Values{1, 1});
  lower.write({0, 0});
  rig.optimizer.step();
  lower.write({0, 3});
  std::string error;
  CHECK(steps_before_error(rig, 5, error) == 1);
  CHECK(mentions(error, {"earlier step", "to its upper_bound"}));
  CHECK(rig.weights("w")[1] == 2);
}

}  // namespace
}  // namespace fusestep::test
