// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"
#include "support/graphs.hpp"
#include "support/tools.hpp"
#include "support/twin.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

Problem with_averages(Problem problem, const Average& average) {
  for (GroupSpec& group : problem.groups) group.keep_average(average);
  return problem;
}

TEST_CASE("An average follows its formula, and stands still when its weight does", "[state]") {
  const auto [warmup, first, second] =
      GENERATE(table<bool, double, double>({{false, 7, 5.5}, {true, 4 + 8.0 / 11, 1 + 2.0 / 11}}));
  Rig rig(with_averages(one_group(Sgd{.lr = 1}, {{"w", {8}}}, {.skip_non_finite = true}),
                        {.decay = 0.75, .warmup = warmup}));
  CHECK(rig.state("w", State::average) == Values{8});
  rig.step({{"w", {4}}});
  rig.step({{"w", {infinity}}});
  rig.step({});
  CHECK(near(rig.state("w", State::average), Values{first}));
  rig.step({{"w", {warmup ? 4.0 : 3.0}}});
  CHECK(near(rig.state("w", State::average), Values{second}));

  rig.write_state("w", State::average, {-3});
  CHECK(rig.state("w", State::average) == Values{-3});
  rig.optimizer.reset_state("w");
  CHECK(rig.state("w", State::average) == rig.weights("w"));
}

TEST_CASE("Weights that are refreshed before their first update start the average again",
          "[state]") {
  const Type type = GENERATE(Type::fp32, Type::bf16);
  const bool by_name = GENERATE(false, true);
  Rig rig(
      with_averages(one_group(delayed_descent(1), {{"new", {8}, type}, {"old", {8}, type}}), {}));
  rig.step({{"old", {1}}});
  for (const auto& [name, tensor] : rig.tensors) {
    tensor.weight.write({2});
    if (by_name) rig.optimizer.refresh_master(name);
  }
  if (!by_name) rig.optimizer.refresh_masters();
  CHECK(rig.state("new", State::average) == Values{2});
  CHECK(rig.rule_state("new", "start") == Values{2});
  CHECK(rig.state("old", State::average) == Values{8});
  CHECK(rig.rule_state("old", "start") == Values{8});
}

TEST_CASE("An infinite weight or average never makes the average NaN", "[state]") {
  const double decay = GENERATE(0.5, 1.0);
  Rig rig(with_averages(one_group(Sgd{}, {{"w", {-infinity, 1}}}), {.decay = decay}));
  rig.step({{"w", {0, 0}}});
  rig.tensors.at("w").weight.write({1, infinity});
  rig.step({{"w", {0, 0}}});
  CHECK(rig.state("w", State::average) == (decay < 1 ? Values{1, infinity} : Values{-infinity, 1}));
}

TEST_CASE("Every rule averages in every precision, in no further launch and with the same weights",
          "[state]") {
  const Tuned tuned({.chunk_size = 1024, .gpu_walk_team = GENERATE(from_range(walks()))});
  Random random(41);
  Problem plain = every_kind(random, {37}, {.clip_norm = 1});
  for (const GroupSpec& group : every_coded_kind(random).groups) plain.groups.push_back(group);
  if (FUSESTEP_HAS_KOKKOS_KERNELS != 0) {
    plain.groups.push_back(
        random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[6], {{5, 9}}));
  }
  plain.groups[0].options.upper_bound = 0.25;
  Twin twin(with_averages(plain, {.decay = 0.3, .warmup = true}));
  Rig without(plain);
  for (int step = 0; step < 4; ++step) {
    const Gradients gradients = random_gradients(random, plain, 1, 0.2);
    CHECK(twin.step_both(gradients));
    without.step(gradients);
  }
  for (const auto& [name, tensor] : without.tensors)
    CHECK(same_bits(twin.weights(name), without.weights(name)));
  CHECK(watch([&] { twin.optimizer.step(); }).kernels ==
        watch([&] { without.optimizer.step(); }).kernels);
}

TEST_CASE("Averages are swapped in and out without the loss of a bit", "[state]") {
  const Tuned tuned({.chunk_size = 16, .gpu_walk_team = GENERATE(from_range(walks()))});
  Random random(42);
  Problem problem = with_averages(every_precision(random, {37, 0}), {.decay = 0.5});
  problem.groups.push_back(random_group(random, "unaveraged", Adam{}, all_precisions()[0], {5}));
  Rig rig(problem);
  for (int step = 0; step < 3; ++step) rig.step(random_gradients(random, problem));
  const Readout before = rig.readout();

  rig.optimizer.swap_averages();
  for (const GroupSpec& group : problem.groups) {
    if (group.rule.name() == ScheduleFree::rule_name) continue;
    const TensorSpec& tensor = group.tensors[0];
    const Values& source =
        before.at(tensor.name + (group.options.average ? " average" : " weights"));
    CHECK(same_bits(rig.weights(tensor.name), round_to(tensor.type, source)));
  }
  rig.optimizer.swap_averages();
  CHECK(same_bits(rig.readout(), before));
}

TEST_CASE("Nothing trains or changes the averages while they are swapped in", "[state][graph]") {
  Graphs graphs;
  Rig rig(with_averages(one_group(Sgd{.lr = 1}, {{"w", {8}, Type::bf16}}), {.decay = 0.75}));
  Optimizer& optimizer = rig.optimizer;
  rig.step({{"w", {4}}});
  const Replay replay = graphs.capture([&] { optimizer.step(); });
  const Readout before = rig.readout();

  optimizer.swap_averages();
  const Array elsewhere(Type::bf16, {0});
  const std::vector<std::function<void()>> calls{
      [&] { optimizer.step(); },
      [&] { optimizer.measure(); },
      [&] { optimizer.close_window(); },
      [&] { optimizer.rebind("w", elsewhere.view(), rig.tensors.at("w").gradient.view()); },
      [&] { optimizer.refresh_masters(); },
      [&] { optimizer.refresh_master("w"); },
      [&] { optimizer.reset_state("w"); },
      [&] { optimizer.add_group(Group("late", Adam{})); },
      [&] { rig.write_state("w", State::master, {1}); },
      [&] { std::ignore = rig.state("w", State::average); }};
  for (const auto& call : calls) CHECK(refused(call, {"swapped in"}));
  replay();
  CHECK(optimizer.report().outcome == Outcome::skipped);
  CHECK(rig.weights("w") == Values{7});

  optimizer.swap_averages();
  CHECK(same_bits(rig.readout(), before));
  replay();
  CHECK(rig.weights("w") == Values{0});
}

TEST_CASE("An average's decay may change, but not whether there is one", "[state]") {
  Rig rig(with_averages(one_group(Sgd{.lr = 1}, {{"w", {8}}}), {}));
  GroupOptions options = rig.optimizer.group_options("group");
  CHECK(options.average.value_or(Average{.decay = 0}).decay == 0.999);
  options.average = Average{.decay = 0.5};
  rig.optimizer.set_group_options("group", options);
  rig.step({{"w", {4}}});
  CHECK(rig.state("w", State::average) == Values{6});
  CHECK(refused([&] { rig.optimizer.set_group_options("group", {}); }, {"no average is given"}));
  CHECK(refused([&] { rig.optimizer.set_group_options("group", {.average = Average{.decay = 2}}); },
                {"average.decay is 2"}));

  Rig without(one_group(Sgd{}, {{"w", {8}}}));
  CHECK(refused([&] { without.optimizer.set_group_options("group", options); },
                {"an average is given"}));
  CHECK(refused([&] { without.optimizer.swap_averages(); }, {"no group has an average"}));
  CHECK(
      refused([&] { std::ignore = without.state("w", State::average); }, {"\"w\"", "no average"}));
}

}  // namespace
}  // namespace fusestep::test
