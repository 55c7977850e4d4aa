// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

TEST_CASE("Weights that are set after the constructor stay, and start their average", "[state]") {
  const Precision precision = GENERATE(from_range(all_precisions()));
  CAPTURE(precision.name);
  Problem problem =
      one_group(Adam{.lr = 0.1}, {{"w", Values(70), precision.type, precision.fp32_gradient}});
  problem.groups[0].options = {.master = precision.master, .average = Average{}};
  Rig rig(problem);
  rig.tensors.at("w").weight.write(Values(70, 2));
  CHECK(rig.state("w", State::average) == Values(70, 2));
  rig.tensors.at("w").weight.write(Values(70, 5));
  for (int step = 0; step < 3; ++step) rig.step({{"w", Values(70)}});
  CHECK(rig.weights("w") == Values(70, 5));
  CHECK(near(rig.state("w", State::average), Values(70, 5), 1e-6));

  rig.tensors.at("w").weight.write(Values(70, 7));
  rig.optimizer.step();
  CHECK(rig.weights("w") == Values(70, 7));
  CHECK(near(rig.state("w", State::average), Values(70, 5.002), 1e-6));
}

TEST_CASE("An average that was written stays, though its tensor has had no update", "[state]") {
  Problem problem = one_group(Sgd{}, {{"w", {1}, Type::fp64}});
  problem.groups[0].options.average = Average{.decay = 0.5};
  Rig rig(problem);
  rig.write_state("w", State::average, {3});
  rig.step({{"w", {0}}});
  CHECK(rig.state("w", State::average) == Values{2});
}

TEST_CASE("A frozen cell's gradient counts as 0, under a mask of any type", "[state]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const auto mask_of = []<class T>(T on) {
    const Kokkos::View<T*> mask("mask", 4);
    Kokkos::deep_copy(Kokkos::subview(mask, std::pair(0, 2)), on);
    return AnyView(mask);
  };
  const std::vector masks{mask_of(1.0F), mask_of(true), mask_of(std::int16_t{1}), mask_of(1),
                          mask_of(std::int64_t{1})};
  Problem problem =
      one_group(Sgd{.lr = 1, .momentum = 0.5}, {{"w", Values(4, 1)}}, {.clip_norm = 2.5});
  problem.groups[0].tensors[0].options.step_factor = masks.at(GENERATE(range(0, 5)));
  Rig rig(problem);
  rig.step({{"w", {3, 4, not_a_number, 100}}}, {.tensor_norms = true});
  const Report report = rig.optimizer.report();
  CHECK(report.gradient_norm == 5);
  CHECK(report.tensor_norms.at(0).gradient == 5);
  CHECK(rig.weights("w") == Values{-0.5, -1, 1, 1});
  CHECK(rig.first_moment("w") == Values{1.5, 2, 0, 0});
}

TEST_CASE("What a frozen cell holds reaches no other cell, no norm and no moment", "[state]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const double fill = GENERATE(-9999.0, 9.97e36, not_a_number);
  const Rule rule = GENERATE(Rule(Lamb{.lr = 0.1}), Rule(Sgd{.lr = 0.1, .weight_decay = 0.5}),
                             Rule(Adam{.lr = 0.1, .weight_decay = 0.5, .decoupled_decay = false}));
  CAPTURE(fill, rule.name());
  Rig without(one_group(rule, {{"w", {3, 4}}}));
  without.step({{"w", {1, -2}}});
  Problem problem = one_group(rule, {{"w", {3, 4, fill}}});
  problem.groups[0].tensors[0].options.step_factor = Array(Type::fp32, {1, 1, 0}).view();
  Rig rig(problem);
  rig.step({{"w", {1, -2, 7}}}, {.tensor_norms = true});
  const Values weights = rig.weights("w");
  CHECK(near({weights[0], weights[1]}, without.weights("w")));
  CHECK(rig.first_moment("w")[2] == 0);
  CHECK(rig.optimizer.report().tensor_norms.at(0).weight == 5);
}

TEST_CASE("An average that is not finite starts again from its mended weight", "[state]") {
  Problem problem = one_group(Sgd{}, {{"w", {-infinity, not_a_number, -infinity}}});
  problem.groups[0].options.average = Average{.decay = 0.5};
  Rig rig(problem);
  rig.step({{"w", Values(3)}});
  rig.tensors.at("w").weight.write({1, 2, -infinity});
  rig.step({{"w", Values(3)}});
  CHECK(rig.state("w", State::average) == Values{1, 2, -infinity});
}

TEST_CASE("Stochastic rounding draws new bits when a tensor's state starts again", "[state]") {
  constexpr std::size_t size = 20'000;
  constexpr double last_place = 0x1p-7;
  Problem problem = one_group(Sgd{.lr = 1}, {{"w", Values(size, 1), Type::bf16}});
  problem.groups[0].options.master = Master::stochastic_rounding;
  const bool resets = GENERATE(false, true);
  Rig rig(problem);
  rig.load({{"w", Values(size, -last_place / 16)}});
  for (int step = 0; step < 64; ++step) {
    if (step % 4 == 0 && resets) rig.optimizer.reset_state("w");
    if (step % 4 == 0 && !resets)
      rig.optimizer = Optimizer(Kokkos::DefaultExecutionSpace(), rig.groups);
    rig.optimizer.step();
  }
  // The number of moves follows Binomial(64, 1/16).
  double squares = 0;
  for (const double weight : rig.weights("w"))
    squares += std::pow((weight - 1) / last_place - 4, 2);
  CHECK(near({std::sqrt(squares / size)}, {std::sqrt(64.0 * 15 / 256)}, 0.03));
}

}  // namespace
}  // namespace fusestep::test
