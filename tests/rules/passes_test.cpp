// SPDX-License-Identifier: Apache-2.0
// A program's rule with sums over rows and columns, and state of those extents.

#include "support/custom_rules.hpp"
#include "support/reference.hpp"
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

/// Adafactor from the paper's formulas, with the settings of `adafactor()`.
struct FactoredReference {
  Values weights, rows, columns;

  void step(const Values& g, double t) {
    const double kept = 1 - std::pow(t, -0.8);
    const auto m = static_cast<double>(rows.size());
    const auto n = static_cast<double>(columns.size());
    for (double& row : rows) row *= kept;
    for (double& column : columns) column *= kept;
    for (std::size_t i = 0; i < g.size(); ++i) {
      rows[i / columns.size()] += (1 - kept) * (g[i] * g[i] + 1e-30) / n;
      columns[i % columns.size()] += (1 - kept) * (g[i] * g[i] + 1e-30) / m;
    }
    double mean = 0;
    for (const double row : rows) mean += row / m;
    Values u = g;
    for (std::size_t i = 0; i < g.size(); ++i)
      u[i] /= std::sqrt(rows[i / columns.size()] * columns[i % columns.size()] / mean);
    const double root_size = std::sqrt(m * n);
    const double rate = 0.05 * std::max(norm_of(weights) / root_size, 1e-3) /
                        std::max(1.0, norm_of(u) / root_size / 0.9);
    for (std::size_t i = 0; i < g.size(); ++i) weights[i] = 0.995 * weights[i] - rate * u[i];
  }
};

TEST_CASE("Sums over rows and columns are right for any shape and spacing", "[rules]") {
  const Tuned tuned(
      {.chunk_size = GENERATE(64, 8192), .gpu_walk_team = GENERATE(from_range(walks()))});
  const Type type = GENERATE(Type::fp64, Type::fp32, Type::bf16);
  Random random(1);
  Problem problem{{random_matrices(random, "w", adafactor(), {"", type},
                                   {{1, 1}, {2, 700}, {300, 3}, {37, 41}, {5, 6, 7}, {8, 16}})}};
  for (std::size_t k = 0; TensorSpec& tensor : problem.groups[0].tensors) {
    tensor.spacing = static_cast<Spacing>(k % 4);
    tensor.gradient_spacing = static_cast<Spacing>(k++ % 5);
  }
  problem.groups[0].tensors[5].spacing = Spacing::transposed;
  Rig rig(problem);
  std::map<std::string, FactoredReference> references;
  for (const TensorSpec& tensor : problem.groups[0].tensors) {
    const auto rows = static_cast<std::size_t>(tensor.shape[0]);
    references[tensor.name] = {tensor.weights, Values(rows), Values(tensor.weights.size() / rows)};
  }
  for (int step = 1; step <= 3; ++step) {
    const Gradients gradients = random_gradients(random, problem);
    rig.step(gradients);
    for (auto& [name, reference] : references) reference.step(gradients.at(name), step);
  }
  for (const auto& [name, reference] : references) {
    CAPTURE(name, type);
    CHECK(near(
        Readout{{"weights", rig.state(name, State::master)},
                {"rows", rig.rule_state(name, "row_squares")},
                {"columns", rig.rule_state(name, "column_squares")}},
        {{"weights", reference.weights}, {"rows", reference.rows}, {"columns", reference.columns}},
        type == Type::fp64 ? 1e-13 : 2e-6));
  }
}

TEST_CASE("A rule of several passes gives the same bits on any threads", "[rules]") {
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Tuned tuned({.chunk_size = 128});
  Random random(2);
  const Problem problem{
      {random_matrices(random, "w", adafactor(), {"", Type::fp32}, {{90, 70}, {900}, {3, 500}})},
      {.clip_norm = 1, .accumulation = {.calls = 2}}};
  const auto run = [&](int threads) {
    Rig rig(problem, with_threads(threads));
    Random draws(3);
    for (int call = 0; call < 6; ++call) rig.step(random_gradients(draws, problem, 1, 0.3));
    return rig.readout();
  };
  const Readout expected = run(1);
  for (const int threads : {2, 3}) CHECK(same_bits(run(threads), expected));
}

TEST_CASE("Adafactor's rate leaves an infinite weight out", "[rules]") {
  Rig masked(one_group(adafactor(), {{"w", {-infinity, 1}}}));
  Rig zero(one_group(adafactor(), {{"w", {0, 1}}}));
  for (Rig* rig : {&masked, &zero}) rig->step({{"w", {1, 1}}});
  CHECK(masked.weights("w") == Values{-infinity, zero.weights("w")[1]});
}

TEST_CASE("State of rows is written and reset by its name, in its own shape", "[rules]") {
  Rig rig(one_group(adafactor(), {{.name = "w", .weights = Values(6, 1), .shape = {2, 3}}}));
  rig.optimizer.write_rule_state("w", "row_squares", Array(Type::fp32, {4, 5}).view());
  CHECK(rig.rule_state("w", "row_squares") == Values{4, 5});
  CHECK(refused(
      [&] {
        rig.optimizer.write_rule_state("w", "row_squares", Array(Type::fp32, Values(3)).view());
      },
      {"\"w\"", "(3", "(2"}));
  CHECK(refused([&] { std::ignore = rig.rule_state("w", "squares"); }, {"squares", "row_squares"}));
  CHECK(refused([&] { rig.optimizer.set_rule("group", adafactor(9)); }, {"least_side"}));
  rig.optimizer.reset_state("w");
  CHECK(rig.rule_state("w", "row_squares") == Values{0, 0});
}

}  // namespace
}  // namespace fusestep::test
