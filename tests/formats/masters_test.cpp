// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

Problem bf16_problem(const Rule& rule, Master master, const Values& weights) {
  Problem problem = one_group(rule, {{"w", weights, Type::bf16}});
  problem.groups[0].options.master = master;
  return problem;
}

TEST_CASE("A master keeps updates that plain rounding loses", "[formats]") {
  const Master master = GENERATE(Master::float32, Master::remainder, Master::none);
  Rig rig(bf16_problem(Lion{.lr = 0x1p-12}, master, {1}));
  for (int step = 0; step < 64; ++step) rig.step({{"w", {1}}});
  CHECK(rig.weights("w") == Values{master == Master::none ? 1 : 1 - 0x1p-6});
}

TEST_CASE("Masters and remainders both retrace fp32 weights to the bit", "[formats]") {
  const Master master = GENERATE(Master::float32, Master::remainder);
  for (const Rule& rule : all_rules()) {
    Random random(3);
    const Values start = round_to(Type::bf16, random.values(300));
    const Problem problem = bf16_problem(rule, master, start);
    Rig narrow(problem);
    Rig wide(one_group(rule, {{"w", start}}));
    for (int step = 0; step < 10; ++step) {
      const Gradients gradients = random_gradients(random, problem);
      narrow.step(gradients);
      wide.step(gradients);
    }
    CAPTURE(rule.name(), master);
    CHECK(same_bits(narrow.state("w", State::master), wide.weights("w")));
  }
}

/// 700 weights of 4 whose masters are 4 - 2^-12, and then the caller's edit of three of them.
struct EditedWeights {
  static constexpr double master = 4 - 0x1p-12;

  EditedWeights(const Rule& rule, Type type, Master held_as, bool follows)
      : rig([&] {
          Problem problem = one_group(rule, {{"w", Values(700, 4), type, false, {}, 1}});
          problem.groups[0].options = {.master = held_as, .master_follows_weight = follows};
          return problem;
        }()) {
    rig.write_state("w", State::master, expected);
    Values weights(700, 4);
    weights[5] = expected[5] = 0;
    weights[300] = expected[300] = -infinity;
    weights[699] = 2;
    // A remainder cannot detect that its weight was edited, but the master that the two form still
    // rounds to the new weight.
    expected[699] = held_as == Master::remainder ? 2 - 0x1p-13 : 2;
    rig.tensors.at("w").weight.write(weights);
  }

  Values expected = Values(700, master);
  Rig rig;
};

TEST_CASE("A master that follows its weight stays only where it still rounds to it", "[formats]") {
  const auto [type, master] =
      GENERATE(std::pair(Type::bf16, Master::float32), std::pair(Type::fp16, Master::float32),
               std::pair(Type::bf16, Master::remainder));
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  CAPTURE(type, master);
  const EditedWeights read(Lion{}, type, master, true);
  CHECK(same_bits(read.rig.state("w", State::master), read.expected));

  for (const Rule& rule : all_rules()) {
    EditedWeights narrow(rule, type, master, true);
    Rig wide(one_group(rule, {{"w", narrow.expected}}));
    for (Rig* rig : {&narrow.rig, &wide}) rig->step({{"w", Values(700, 1)}});
    CAPTURE(rule.name());
    CHECK(same_bits(narrow.rig.state("w", State::master), wide.weights("w")));
  }
}

TEST_CASE("A master can be told at the start not to follow its weight", "[formats]") {
  EditedWeights edited(Lion{.lr = 1}, Type::bf16, Master::float32, false);
  edited.rig.step({{"w", Values(700, 1)}});
  CHECK(edited.rig.weights("w") == Values(700, 3));
  const auto change = [&] {
    edited.rig.optimizer.set_group_options("group", {.master_follows_weight = true});
  };
  CHECK(refused(change, {"master_follows_weight"}));
}

TEST_CASE("A remainder holds any lower half, with ties away from zero and NaN kept", "[formats]") {
  Values masters;
  Values weights;
  const auto expect = [&](std::uint32_t master, std::uint32_t weight) {
    masters.push_back(std::bit_cast<float>(master));
    weights.push_back(decode(Type::bf16, static_cast<std::uint16_t>(weight)));
  };
  for (std::uint32_t lower = 0; lower < 0x10000; ++lower) {
    const std::uint32_t upper = lower % 3 == 0 ? 0xC07F : 0x3F80;
    expect(upper << 16U | lower, lower < 0x8000 ? upper : upper + 1);
  }
  expect(0x7F7FFFFF, 0x7F80);
  expect(0x7FFFFFFF, 0x7FC0);
  expect(0xFFFFFFFF, 0x7FC0);

  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(set);
    const Tuned tuned({.instruction_set = set});
    Problem problem = bf16_problem(Lion{.lr = 0}, Master::remainder, Values(masters.size()));
    problem.groups[0].options.master_follows_weight = false;  // or an infinite weight is an edit
    Rig rig(problem);
    rig.write_state("w", State::master, masters);
    for (int step = 0; step < 2; ++step) {
      CHECK(same_bits(rig.state("w", State::master), masters));
      CHECK(same_bits(rig.weights("w"), weights));
      rig.optimizer.step();
    }
  }
}

TEST_CASE("Stochastic rounding is unbiased and keyed by seed, tensor, element and step",
          "[formats]") {
  constexpr std::size_t count = 8192;
  const Tuned tuned({.chunk_size = count / 2});
  const Values ones(count, 1);
  // A step takes a quarter of the gap below 1, so a quarter of the weights should fall.
  Problem problem = bf16_problem(Lion{.lr = 0x1p-10}, Master::stochastic_rounding, ones);
  problem.groups[0].tensors.push_back({"other", ones, Type::bf16});
  const auto stepped = [&](Rig& rig) {
    rig.tensors.at("w").weight.write(ones);
    rig.step({{"w", ones}, {"other", ones}});
    return rig.weights("w");
  };
  // Independent draws agree with probability 1/16 + 9/16; the bound is five standard deviations.
  const auto independent = [](const Values& a, const Values& b) {
    double equal = 0;
    for (std::size_t i = 0; i < count / 2; ++i) equal += a[i] == b[i];
    return within({equal / (0.5 * count)}, {0.625}, {0.038});
  };

  Rig rig(problem);
  const Values first = stepped(rig);
  const auto fallen = std::ranges::count(first, 1 - 0x1p-8);
  CHECK(fallen + std::ranges::count(first, 1) == count);
  CHECK(within({static_cast<double>(fallen) / count}, {0.25}, {0.024}));

  CHECK(independent(first, rig.weights("other")));
  CHECK(independent(first, Values(first.begin() + 1, first.end())));
  CHECK(independent(first, Values(first.begin() + count / 2, first.end())));
  CHECK(independent(first, stepped(rig)));
  {
    const Tuned other_blocks({.chunk_size = 32});
    Rig again(problem);
    CHECK(same_bits(stepped(again), first));
  }
  for (const std::uint64_t seed : {std::uint64_t{1}, std::uint64_t{1} << 40U}) {
    problem.options.seed = seed;
    Rig reseeded(problem);
    CHECK(independent(first, stepped(reseeded)));
  }
}

TEST_CASE("Stochastic rounding leaves exact values and NaN alone", "[formats]") {
  Values weights = round_to(Type::bf16, Random(4).values(1000));
  weights[17] = not_a_number;
  Rig rig(bf16_problem(Lion{.lr = 0}, Master::stochastic_rounding, weights));
  rig.optimizer.step();
  CHECK(same_bits(rig.weights("w"), weights));
}

TEST_CASE("Masters are refreshed from overwritten weights on request", "[formats]") {
  const Master master = GENERATE(Master::float32, Master::remainder);
  Problem problem = bf16_problem(Adam{.lr = 0.1}, master, {1});
  problem.groups[0].tensors.push_back({"other", {1}, Type::bf16});
  Rig rig(problem);
  const Gradients ones{{"w", {1}}, {"other", {1}}};
  rig.step(ones);

  rig.tensors.at("w").weight.write({3});
  rig.optimizer.refresh_master("w");
  CHECK(rig.state("w", State::master) == Values{3});
  rig.step(ones);
  CHECK(near(rig.state("w", State::master), {2.9}));
  CHECK(near(rig.state("other", State::master), {0.8}));

  rig.optimizer.refresh_masters();
  CHECK(rig.state("w", State::master) == round_to(Type::bf16, Values{2.9}));
  CHECK(rig.state("other", State::master) == round_to(Type::bf16, Values{0.8}));
}

TEST_CASE("Weights without a master may be edited between steps", "[formats]") {
  const Type type = GENERATE(Type::fp32, Type::fp64, Type::fp16);
  Problem problem = one_group(Adam{.lr = 0.125}, {{"w", {1}, type}});
  problem.groups[0].options.master = Master::none;
  Rig rig(problem);
  rig.step({{"w", {1}}});
  rig.tensors.at("w").weight.write({5});
  rig.step({{"w", {1}}});
  CHECK(near(rig.weights("w"), {4.875}));
}

}  // namespace
}  // namespace fusestep::test
