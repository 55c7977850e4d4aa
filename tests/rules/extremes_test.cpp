// SPDX-License-Identifier: Apache-2.0
#include "support/reference.hpp"
#include "support/rig.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

TEST_CASE("A masked logit stays infinite", "[rules]") {
  for (const Rule& rule : {Rule(Adam{.lr = 0.1}), Rule(Lion{.lr = 0.1})}) {
    Rig rig(one_group(rule, {{"w", {-infinity, 1}}}));
    rig.step({{"w", {0, 1}}});
    CHECK(near(rig.weights("w"), Values{-infinity, 0.9}));
  }
}

TEST_CASE("Beside an infinite weight, the others move as they do beside a zero", "[rules]") {
  std::vector<Rule> rules = all_rules();
  rules.emplace_back(Lamb{.lr = 0.1, .norm_of_master = false});
  if (FUSESTEP_HAS_KOKKOS_KERNELS != 0) rules.emplace_back(Muon{.lr = 0.1, .weight_decay = 0.1});
  for (const Rule& rule : rules) {
    for (const Precision& precision : all_precisions()) {
      CAPTURE(rule.name(), precision.name);
      const auto trained = [&](double first) {
        Problem problem = one_group(rule, {{"w", {first, 1, 2}, precision.type, false, {}, 0, {1, 3}}});
        problem.groups[0].options = {.master = precision.master, .average = Average{}};
        Rig rig(problem);
        for (int step = 0; step < 3; ++step) rig.step({{"w", {0, 1, -0.5}}});
        CHECK(rig.state("w", State::average)[0] == first);
        return rig.weights("w");
      };
      Values expected = trained(0);
      expected[0] = -infinity;
      CHECK(same_bits(trained(-infinity), expected));
    }
  }
}

TEST_CASE("Where squares underflow, a step is no larger than in exact arithmetic", "[rules]") {
  const Rule rule = GENERATE(Rule(Adam{.lr = 0.01, .eps = 1e-30}), Rule(Adam{.lr = 0.01, .eps = 1e-30, .amsgrad = true}),
                             Rule(Lamb{.lr = 0.01, .eps = 1e-30}));
  const double first_gradient = GENERATE(1e-18, 1e-24);
  const double later_gradients = GENERATE(0.0, 1e-18);
  const Problem problem = one_group(rule, {{"w", {1}, Type::fp32, false, {.use_trust_ratio = false}}});
  Rig rig(problem);
  Reference reference(problem);
  const Values& exact = reference.tensor("w").state.at(State::master);
  for (int step = 0; step < 200; ++step) {
    const Gradients gradients{{"w", round_to(Type::fp32, Values{step == 0 ? first_gradient : later_gradients})}};
    const double before = rig.weights("w")[0];
    const double exact_before = exact[0];
    rig.step(gradients);
    reference.step(gradients);
    CAPTURE(rule.name(), first_gradient, later_gradients, step);
    const double moved = before - rig.weights("w")[0];
    REQUIRE(moved >= 0);
    REQUIRE(moved <= exact_before - exact[0] + spacing(Type::fp32, 1));
  }
}

TEST_CASE("With eps 0, a weight that never had a gradient stays", "[rules]") {
  const Rule rule = GENERATE(Rule(Adam{.lr = 0.25, .eps = 0}), Rule(Adam{.lr = 0.25, .eps = 0, .amsgrad = true}),
                             Rule(Lamb{.lr = 0.25, .eps = 0}));
  const Type type = GENERATE(Type::fp32, Type::fp64);
  Rig rig(one_group(rule, {{"w", {1, 1}, type, false, {.use_trust_ratio = false}}}));
  for (int step = 0; step < 2; ++step) rig.step({{"w", {0, 3}}});
  CHECK(near(rig.weights("w"), Values{1, 0.5}));
}

}  // namespace
}  // namespace fusestep::test
