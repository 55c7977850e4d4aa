// SPDX-License-Identifier: Apache-2.0
#include "support/reference_soap.hpp"
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <fusestep/config.hpp>

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

#if FUSESTEP_HAS_LAPACK

Problem one_matrix(const Soap& rule, std::int64_t rows, std::int64_t columns, Type type) {
  return one_group(rule, {{.name = "w",
                           .weights = Values(static_cast<std::size_t>(rows * columns), 1),
                           .type = type,
                           .shape = {rows, columns}}});
}

Values times(Values values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

// At the first step, all but the diagonal of the rotated gradient is rounding error. Only `eps`
// keeps Adam from making whole steps of that.
TEST_CASE("SOAP follows the reference in each block", "[rules]") {
  const Tuned tuned({.chunk_size = 16, .gpu_walk_team = GENERATE(from_range(walks()))});
  const auto [type, interval, steps, tolerance] = GENERATE(table<Type, int, int, double>(
      {{Type::fp64, 1, 20, 1e-9}, {Type::fp64, 3, 7, 1e-9}, {Type::fp32, 2, 5, 1e-4}}));
  const Soap rule{.lr = 0.01,
                  .beta1 = 0.8,
                  .beta2 = 0.9,
                  .eps = 1e-2,
                  .weight_decay = 0.1,
                  .shampoo_beta = 0.7,
                  .precondition_frequency = interval,
                  .max_block_size = 4,
                  .kl = GENERATE(false, true)};
  // The blocks have sides of 4 and 3, so that no factor has two eigenvalues of 0.
  constexpr std::size_t rows = 7, columns = 11;
  const auto block_of = [](const Values& all, std::size_t block) {
    const std::size_t top = block / 3 * 4, left = block % 3 * 4;
    return Dense::from(top == 4 ? 3 : 4, left == 8 ? 3 : 4,
                       [&](auto i, auto j) { return all[(top + i) * columns + left + j]; });
  };
  Rig rig(one_matrix(rule, rows, columns, type));
  std::vector<ReferenceSoap> references;
  references.reserve(6);
  for (std::size_t block = 0; block < 6; ++block)
    references.emplace_back(rule, block_of(rig.weights("w"), block));
  Random random(1);
  for (int step = 0; step < steps; ++step) {
    const Values gradient = round_to(type, random.values(rows * columns));
    rig.step({{"w", gradient}});
    for (std::size_t block = 0; ReferenceSoap& reference : references) {
      reference.step(block_of(gradient, block));
      REQUIRE(
          near(block_of(rig.weights("w"), block++).values, reference.weights.values, tolerance));
    }
  }
}

TEST_CASE("SOAP gives vectors Adam's step, and 16-bit weights that of their masters", "[rules]") {
  const Soap soap{.lr = 0.01, .beta1 = 0.9, .beta2 = 0.99, .weight_decay = 0.1};
  const Values start = round_to(Type::bf16, Random(2).values(12));
  Rig rig(
      one_group(soap, {{.name = "vector", .weights = start},
                       {.name = "token", .weights = start, .shape = {1, 1, 12}},
                       {.name = "wide", .weights = start, .shape = {3, 4}},
                       {.name = "narrow", .weights = start, .type = Type::bf16, .shape = {3, 4}}}));
  Rig adam(one_group(Adam{.lr = 0.01, .beta2 = 0.99, .weight_decay = 0.1}, {{"vector", start}}));
  Random random(3);
  for (int step = 0; step < 3; ++step) {
    const Values g = round_to(Type::bf16, random.values(12));
    rig.step({{"vector", g}, {"token", g}, {"wide", g}, {"narrow", g}});
    adam.step({{"vector", g}});
  }
  CHECK(near(rig.weights("vector"), adam.weights("vector"), 1e-6));
  CHECK(same_bits(rig.weights("token"), rig.weights("vector")));
  CHECK(same_bits(rig.state("narrow", State::master), rig.weights("wide")));
}

TEST_CASE("SOAP's path is the same in any units, if eps has them too", "[rules]") {
  const bool kl = GENERATE(false, true);
  const int power = GENERATE(7, 100, -91, -801);
  const Type type = power < -800 ? Type::fp64 : Type::fp32;
  const auto path = [&](double unit) {
    Rig rig(one_matrix({.eps = 1e-6 * unit, .precondition_frequency = 2, .kl = kl}, 5, 6, type));
    Random random(4);
    // The gradients grow, so that the state has to change its own unit on the way.
    for (int step = 0; step < 8; ++step)
      rig.step({{"w", times(round_to(type, random.values(30)), std::ldexp(unit, 3 * step))}});
    return rig.weights("w");
  };
  CHECK(same_bits(path(std::ldexp(1, power)), path(1)));
}

TEST_CASE("SOAP takes small, finite steps on degenerate gradients of any size", "[rules]") {
  const Type type = GENERATE(Type::fp32, Type::fp64);
  const Soap rule{
      .eps = GENERATE(0.0, 1e-7), .precondition_frequency = 2, .kl = GENERATE(false, true)};
  const double huge = type == Type::fp32 ? 3e38 : 1e308, tiny = type == Type::fp32 ? 1e-44 : 1e-320;
  const Values any = Random(5).values(24);
  const Values rank_one =
      Dense::from(4, 6, [&](auto i, auto j) { return std::tanh(any[i] * 9) * any[j] / 9; }).values;
  Values one_cell(24);
  one_cell[7] = 1;
  for (const Values& shape : {Values(24), Values(24, 1), rank_one, one_cell}) {
    Problem problem = one_matrix(rule, 4, 6, type);
    problem.groups[0].tensors.push_back({.name = "v", .weights = Values(24, 1), .type = type});
    problem.groups[0].tensors.push_back(
        {.name = "square", .weights = Values(16, 1), .type = type, .shape = {4, 4}});
    Rig rig(problem);
    for (const double size : {0.0, tiny, tiny, 1.0, 1.0, huge, huge, 0.0, tiny, 1.0}) {
      const Values gradient = round_to(type, times(shape, size));
      rig.step({{"w", gradient},
                {"v", gradient},
                {"square", Values(gradient.begin(), gradient.begin() + 16)}});
    }
    const Values reach(24, shape == Values(24) ? 0 : 1);
    CHECK(within(rig.weights("w"), Values(24, 1), reach));
    CHECK(within(rig.weights("v"), Values(24, 1), reach));
    CHECK(within(rig.weights("square"), Values(16, 1), Values(16, 10 * rule.lr * 1000 * 4)));
  }
}

TEST_CASE("SOAP's steps on a thin matrix stay short while its factor fills up", "[rules]") {
  const Problem problem = one_matrix({.lr = 1, .precondition_frequency = 1}, 2, 48, Type::fp64);
  Rig rig(problem);
  Random random(8);
  for (int step = 0; step < 30; ++step) {
    const Values before = rig.weights("w");
    rig.step(random_gradients(random, problem));
    // The bases keep lengths, so no weight can move further than all 96 ratios together.
    REQUIRE(within(rig.weights("w"), before, Values(96, 10 * std::sqrt(96))));
  }
}

TEST_CASE("SOAP shows a gradient that is not finite in the weights", "[rules]") {
  Rig rig(one_matrix({}, 3, 3, Type::fp32));
  Values gradient(9, 1);
  gradient[4] = GENERATE(infinity, not_a_number);
  rig.step({{"w", gradient}});
  CHECK(std::isnan(rig.weights("w")[4]));
}

TEST_CASE("SOAP's bits depend neither on threads nor on the other tensors", "[rules]") {
  Random random(6);
  const Soap rule{.precondition_frequency = 2, .max_block_size = 5};
  const Problem problem{
      {random_matrices(random, "w", rule, all_precisions()[0], {{9, 4}, {9, 4}, {9, 4}})}};
  Rig batch(problem, with_threads(3));
  Rig alone(one_group(rule, {problem.groups[0].tensors[2]}), with_threads(1));
  for (int step = 0; step < 6; ++step) {
    Gradients gradients = random_gradients(random, problem);
    if (step == 0 || step == 3) gradients.erase("w.2");
    batch.step(gradients);
    if (gradients.contains("w.2")) alone.step({{"w.2", gradients.at("w.2")}});
  }
  CHECK(same_bits(alone.weights("w.2"), batch.weights("w.2")));
}

TEST_CASE("SOAP's bases stay orthonormal, and start again after reset_state", "[rules]") {
  const Problem problem = one_matrix({.precondition_frequency = 1}, 6, 6, Type::fp32);
  Rig rig(problem), fresh(problem);
  Random random(7);
  for (int step = 0; step < 400; ++step) rig.step(random_gradients(random, problem));
  const Dense basis{6, 6, rig.rule_state("w", "row_basis")};
  CHECK(within((basis * basis.turned()).values, Dense::identity(6).values, Values(36, 2e-6)));

  rig.optimizer.reset_state("w");
  const Gradients gradients = random_gradients(random, problem);
  rig.step(gradients);
  fresh.step(gradients);
  CHECK(same_bits(rig.rule_state("w", "column_basis"), fresh.rule_state("w", "column_basis")));
}

TEST_CASE("SOAP refuses narrow moments, pieces and bad settings by name", "[rules]") {
  const auto build = [](const Problem& problem) { return [=] { const Rig rig(problem); }; };
  Problem problem = one_matrix({}, 2, 2, Type::fp32);
  CHECK(refused(build(with_moments(problem, Moments::bfloat16)), {"moments", "soap"}));
  CHECK(refused(build(one_matrix({.precondition_frequency = 0}, 2, 2, Type::fp32)),
                {"precondition_frequency"}));
  CHECK(
      refused(build(one_matrix({.max_block_size = 20000}, 2, 2, Type::fp32)), {"max_block_size"}));
  problem.groups[0].tensors[0].options.piece = Piece{{2, 2}};
  CHECK(refused(build(problem), {"\"w\"", "piece"}));
}

#else

TEST_CASE("Without LAPACK, SOAP is refused with what it needs", "[rules]") {
  CHECK(refused([] { const Rig rig(one_group(Soap{}, {})); }, {"LAPACK"}));
}

#endif

}  // namespace
}  // namespace fusestep::test
