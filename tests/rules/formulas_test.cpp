// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cfenv>
#include <cfloat>
#include <cmath>

namespace fusestep::test {
namespace {

TEST_CASE("Every rule in every precision follows the reference", "[rules]") {
  const Tuned tuned({.chunk_size = 64});
  Random random(1);
  const Problem problem = every_kind(random, {1, 150});
  Twin twin(problem);
  for (int step = 0; step < 5; ++step) {
    CAPTURE(step);
    REQUIRE(twin.step_both(random_gradients(random, problem)));
  }
}

TEST_CASE("Random tensor lists with schedules, bounds and exemptions follow the reference",
          "[rules]") {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const Tuned tuned({.chunk_size = std::int64_t{1} << (seed % 10)});
    Random random(seed);
    const Problem problem = random_problem(random, 200);
    Twin twin(problem);
    for (int step = 0; step < 8; ++step) {
      CAPTURE(seed, step);
      REQUIRE(twin.step_both(random_gradients(random, problem, 1, 0.2)));
    }
  }
}

TEST_CASE("Tensors around the default block size follow the reference", "[rules]") {
  const auto block = static_cast<std::size_t>(detail::default_tuning().chunk_size);
  const Rule rule = GENERATE(Rule(Adam{.lr = 0.1}), Rule(Lion{.lr = 0.1}), Rule(Lamb{.lr = 0.1}));
  Random random(2);
  const Problem problem{{random_group(random, "w", rule, {"fp32", Type::fp32},
                                      {block - 1, block, block + 1, 3 * block + 5})},
                        {.clip_norm = 1}};
  Twin twin(problem);
  for (int step = 0; step < 2; ++step) REQUIRE(twin.step_both(random_gradients(random, problem)));
}

TEST_CASE("Default settings are the documented ones", "[rules]") {
  const Adam adam;
  const Lion lion;
  const Lamb lamb;
  CHECK(Values{adam.lr, adam.beta1, adam.beta2, adam.eps, adam.weight_decay} ==
        Values{1e-3, 0.9, 0.999, 1e-8, 0});
  CHECK((adam.decoupled_decay && adam.bias_correction && !adam.amsgrad));
  CHECK(Values{lion.lr, lion.beta1, lion.beta2, lion.weight_decay} == Values{1e-4, 0.9, 0.99, 0});
  CHECK(Values{lamb.lr, lamb.beta1, lamb.beta2, lamb.eps, lamb.weight_decay} ==
        Values{1e-3, 0.9, 0.999, 1e-6, 0});
}

TEST_CASE("One minus beta is worked out in double", "[rules]") {
  // In float, 1 - 0.999 is off by 1.3e-5.
  Rig rig(one_group(Adam{.lr = 0.1}, {{"w", {1}}}));
  rig.step({{"w", {1}}});
  CHECK(near(rig.state("w", State::second_moment), {1e-3}, 2e-7));
  CHECK(near(rig.weights("w"), {0.9}, 2e-7));
}

TEST_CASE("Lion does not move on a zero of either sign, and passes NaN on", "[rules]") {
  const Type type = GENERATE(Type::fp32, Type::fp64);
  Rig rig(one_group(Lion{.lr = 0.1}, {{"w", {1, 1, 1, 1}, type}}));
  rig.step({{"w", {0, -0.0, 1, not_a_number}}});
  CHECK(near(rig.weights("w"), {1, 1, 0.9, not_a_number}));
}

TEST_CASE("LAMB's ratio is 1 when a norm is zero", "[rules]") {
  Rig rig(one_group(Lamb{.lr = 0.1}, {{"zero", {0, 0}}, {"still", {3, 4}}}));
  rig.step({{"zero", {1, 1}}, {"still", {0, 0}}});
  CHECK(near(rig.weights("zero"), {-0.1, -0.1}));
  CHECK(rig.weights("still") == Values{3, 4});
}

TEST_CASE("LAMB's ratio is per tensor, is reported, and can be left out", "[rules]") {
  Rig rig({{{"adam", Adam{}, {{"other", {1}}}},
            {"lamb",
             Lamb{.lr = 0.1},
             {{"a", {3, 4}},
              {"b", {1}},
              {.name = "plain", .weights = {3, 4}, .options = {.use_trust_ratio = false}}}}}});
  rig.step({{"other", {1}}, {"a", {1, 1}}, {"b", {1}}, {"plain", {1, 1}}});
  CHECK(near(rig.weights("a"), {2.646447, 3.646447}));
  CHECK(near(rig.weights("b"), {0.9}));
  CHECK(near(rig.weights("plain"), {2.9, 3.9}));

  const std::vector<TrustRatio> ratios = rig.optimizer.report().trust_ratios;
  REQUIRE(ratios.size() == 3);
  CHECK(ratios[0].tensor == "a");
  CHECK(near({ratios[0].weight_norm, ratios[0].update_norm, ratios[0].ratio},
             {5, 1.414214, 3.535534}));
  CHECK(ratios[2].ratio == 1);
}

TEST_CASE("LAMB takes the norm of the master or of the 16-bit weights", "[rules]") {
  const bool of_master = GENERATE(true, false);
  const Master master = GENERATE(Master::float32, Master::remainder);
  Problem problem =
      one_group(Lamb{.lr = 0.1, .norm_of_master = of_master}, {{"w", {1}, Type::bf16}});
  problem.groups[0].options.master = master;
  Rig rig(problem);
  rig.write_state("w", State::master, {1.003});  // the weight stays 1
  rig.step({{"w", {1}}});
  CHECK(near({rig.optimizer.report().trust_ratios.at(0).weight_norm}, {of_master ? 1.003 : 1}));
  CHECK(near(rig.state("w", State::master), {of_master ? 0.9027 : 0.903}));
}

TEST_CASE("Schedules give the rates worked out by hand", "[rules]") {
  const auto [decay, factors] = GENERATE(
      table<Decay, Values>({{Decay::constant, {0.5, 1, 1, 1, 1, 1, 1, 1}},
                            {Decay::linear, {0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2}},
                            {Decay::cosine, {0.5, 1, 1, 0.8828427, 0.6, 0.3171573, 0.2, 0.2}},
                            {Decay::polynomial, {0.5, 1, 1, 0.65, 0.4, 0.25, 0.2, 0.2}}}));
  Problem problem = one_group(Lion{.lr = 2}, {{"w", {0}, Type::fp64}}, {.skip_non_finite = true});
  problem.groups[0].options.schedule = {.decay = decay,
                                        .warmup_steps = 2,
                                        .total_steps = 6,
                                        .final_factor = factors.back(),
                                        .power = 2};
  Rig rig(problem);
  double weight = 0;
  for (const double factor : factors) {
    rig.step({{"w", {infinity}}});  // only applied steps count
    CHECK(near({rig.optimizer.scheduled_learning_rate("group")}, {2 * factor}));
    rig.step({{"w", {1}}});
    weight -= 2 * factor;
    CHECK(near(rig.weights("w"), {weight}));
  }

  rig.optimizer.set_steps(4);
  CHECK(rig.optimizer.report().steps == 4);
  rig.step({{"w", {1}}});
  CHECK(near(rig.weights("w"), {weight - 2 * factors[4]}));
}

TEST_CASE("Bounds clamp the weights and their masters, not the moments", "[rules]") {
  const Type type = GENERATE(Type::fp32, Type::fp64, Type::bf16);
  for (const Rule& rule : all_rules()) {
    Problem problem = one_group(rule, {{"w", {0.5, -2, 0.75, 2}, type}});
    problem.groups[0].options = {.lower_bound = 0.5, .upper_bound = 1};
    Twin twin(problem);
    CHECK(twin.step_both({{"w", {1, -1, 1, 1}}}));
    const Values masters = twin.state("w", State::master);
    CHECK(Values{masters[0], masters[1], masters[3]} == Values{0.5, 0.5, 1});
  }
}

TEST_CASE("Bounds do not hide a NaN", "[rules]") {
  Problem problem = one_group(Adam{}, {{"w", Values(40, 0.5)}});
  problem.groups[0].options = {.lower_bound = 0, .upper_bound = 1};
  Rig rig(problem);
  rig.step({{"w", Values(40, not_a_number)}});
  CHECK(same_bits(rig.weights("w"), Values(40, not_a_number)));
}

TEST_CASE("No stored moment is subnormal, and the floating-point mode is left alone", "[rules]") {
  // Under these rules each moment decays through the subnormal range of its type.
  const Values tiny{1, 1e-18, 1e-150, 1e-300};
  const std::vector<TensorSpec> singles{{"adam32", Values(4, 1)},
                                        {"adam64", Values(4, 1), Type::fp64}};
  Rig rig({{{"adam", Adam{.lr = 0.1, .beta2 = 0.95, .amsgrad = true}, singles},
            {"defaults", Adam{.lr = 0.1}, {{"defaults", Values(4, 1)}}},
            {"lion", Lion{.lr = 0.1, .beta2 = 0.9}, {{"lion", Values(4, 1)}}},
            {"lamb", Lamb{.beta2 = 0.95}, {{"lamb", Values(4, 1)}}}}});
  Gradients gradients;
  for (const auto& [name, tensor] : rig.tensors) gradients[name] = tiny;
  rig.step(gradients);
  rig.optimizer.zero_grad();
  int subnormals = 0;
  for (int step = 0; step <= 2000; ++step) {
    if (step % 50 == 0) {
      for (const auto& [name, values] : rig.readout()) {
        if (!name.ends_with("moment")) continue;
        const double least = name.starts_with("adam64") ? DBL_MIN : FLT_MIN;
        for (const double value : values) subnormals += value != 0 && std::abs(value) < least;
      }
    }
    rig.optimizer.step();
  }
  CHECK(subnormals == 0);

  const volatile float least = FLT_MIN;
  const volatile float subnormal = least / 2;
  CHECK(subnormal * 2 == least);
  CHECK(std::fegetround() == FE_TONEAREST);
}

TEST_CASE("A schedule warms up, stays and decays", "[rules]") {
  Problem problem = one_group(Sgd{.lr = 1}, {{"w", {0}}});
  Schedule& schedule = problem.groups[0].options.schedule;
  schedule = {.decay = Decay::linear, .warmup_steps = 2, .total_steps = 8, .stable_steps = 2};
  Rig rig(problem);
  double moved = 0;
  for (const double rate : {0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0}) {
    CHECK(rig.optimizer.scheduled_learning_rate("group") == rate);
    rig.step({{"w", {-1}}});
    moved += rate;
    CHECK(rig.weights("w") == Values{moved});
  }
  schedule.stable_steps = 6;
  CHECK(refused([&] { Rig{problem}; }, {"total_steps is 8", "stable_steps, 6"}));
}

}  // namespace
}  // namespace fusestep::test
