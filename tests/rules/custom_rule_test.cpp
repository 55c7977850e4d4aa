// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

TEST_CASE("A program's rule has every precision, 8-bit moments, clipping and accumulation",
          "[rules]") {
  const Tuned tuned({.chunk_size = 1024, .gpu_walk_team = GENERATE(from_range(walks()))});
  const Adam adam{.lr = 0.05, .weight_decay = 0.1};
  Random random(31);
  Problem problem{
      {},
      {.clip_norm = 1, .loss_scaling = LossScaling{.initial = 4}, .accumulation = {.calls = 2}}};
  for (const Precision& precision : all_precisions()) {
    const bool is_coded = problem.groups.size() % 4 == 0;
    problem.groups.push_back(
        random_group(random, precision.name, adam, precision, {is_coded ? 4100U : 70U, 3}));
    problem.groups.back().tensors[1].options.use_weight_decay = false;
    problem.groups.back().options.moments = Moments::int8;
    problem.groups.back().options.schedule.warmup_steps = 3;
    problem.groups.back().options.average = Average{.decay = 0.5};
  }
  Problem own = problem;
  for (GroupSpec& group : own.groups) group.rule = ademamix(adam, 0.9, 0);
  Twin twin(own);
  twin.reference = Reference(problem);
  for (int call = 0; call < 6; ++call) CHECK(twin.step_both(random_gradients(random, problem)));
}

TEST_CASE("A rule keeps eight named arrays, one of which starts as the weight", "[rules]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const Type type = GENERATE(Type::fp32, Type::fp64, Type::bf16);
  // 8 bits hold the gradients exactly, and would round this weight.
  const auto all = [](double value) { return Values(4099, value); };
  Problem problem = one_group(delayed_descent(0.5), {{"w", all(1.0625), type}});
  problem.groups[0].options.moments = GENERATE(Moments::full, Moments::int8);
  Rig rig(problem);
  for (int step = 1; step <= 9; ++step) rig.step({{"w", all(step)}});
  CHECK(rig.weights("w") == all(0.0625));
  CHECK(rig.rule_state("w", "start") == all(1.0625));
  for (int ago = 1; ago <= 7; ++ago)
    CHECK(rig.rule_state("w", "past" + std::to_string(ago)) == all(10 - ago));

  rig.optimizer.write_rule_state("w", "past7", Array(state_type(type), all(-2)).view());
  rig.optimizer.step();
  CHECK(rig.weights("w") == all(2.0625));
  rig.optimizer.reset_state("w");
  CHECK(rig.rule_state("w", "start") == all(2.0625));
  CHECK(rig.rule_state("w", "past1") == all(0));
  CHECK(refused([&] { std::ignore = rig.first_moment("w"); },
                {"delayed_descent", "keeps no first_moment"}));
}

TEST_CASE("A rule may keep no state, and its settings are checked and changed", "[rules]") {
  Rig rig(one_group(plain_descent(0.5), {{"w", {1, 2}}}));
  rig.step({{"w", {1, -1}}});
  rig.optimizer.set_learning_rate("group", 2);
  rig.optimizer.step();
  CHECK(rig.weights("w") == Values{-1.5, 4.5});
  CHECK(refused([&] { rig.optimizer.set_rule("group", plain_descent(-1)); }, {"lr is -1"}));
  CHECK(refused([&] { rig.optimizer.set_rule("group", delayed_descent(1)); },
                {"delayed_descent", "expected plain_descent"}));
  CHECK(refused([] { Rig(one_group(ademamix({}, 1, 0), {})); }, {"beta3 is 1", "[0, 1)"}));
}

}  // namespace
}  // namespace fusestep::test
