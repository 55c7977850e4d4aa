// SPDX-License-Identifier: Apache-2.0
#include "support/tools.hpp"
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

#if FUSESTEP_HAS_KOKKOS_KERNELS

const Muon muon{.lr = 0.02, .weight_decay = 0.1};

TEST_CASE("Muon follows the reference for every shape and precision, beside Adam", "[rules]") {
  const int team = GENERATE(0, 1);
  const Tuned tuned({.block = 16, .gpu_walk_team = team});
  Random random(1);
  Problem problem{{random_group(random, "vectors", Adam{}, all_precisions()[0], {7})}};
  for (const Precision& precision : all_precisions()) {
    Muon rule = muon;
    rule.nesterov = problem.groups.size() % 3 != 0;
    rule.adjust_lr = static_cast<RateAdjustment>(problem.groups.size() % 4);
    rule.ns_steps = problem.groups.size() == 5 ? 2 : 5;
    problem.groups.push_back(
        random_matrices(random, precision.name, rule, precision,
                        {{9, 4}, {4, 9}, {5, 5}, {1, 6}, {6, 1}, {3, 2, 4}, {0, 3}}));
  }
  Twin twin(problem);
  for (int step = 0; step < 3; ++step) {
    REQUIRE(twin.step_both(random_gradients(random, problem, 1, 0.2)));
  }
}

TEST_CASE("Muon follows the reference through windows, clipping, a skip and 8-bit moments",
          "[rules]") {
  Random random(2);
  Problem problem{
      {random_matrices(random, "w", muon, all_precisions()[8], {{8, 520}, {6, 3}})},
      {.clip_norm = 1, .loss_scaling = LossScaling{.initial = 4}, .accumulation = {.calls = 2}}};
  problem.groups[0].options.moments = GENERATE(Moments::full, Moments::int8);
  Twin twin(problem);
  for (int call = 0; call < 6; ++call) {
    REQUIRE(twin.step_both(random_gradients(random, problem), {.overflow = call == 2}));
  }
}

TEST_CASE("Muon brings a diagonal gradient's entries near 1, and leaves zeros", "[rules]") {
  Rig rig(one_group(Muon{.lr = 1}, {{.name = "w", .weights = Values(6), .shape = {2, 3}},
                                    {.name = "zero", .weights = Values(6, 2), .shape = {3, 2}}}));
  rig.step({{"w", {3, 0, 0, 0, -4, 0}}, {"zero", Values(6)}});
  const auto iterated = [](double x) {
    for (int step = 0; step < 5; ++step) {
      x = 3.4445 * x - 4.775 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
    }
    return x;
  };
  CHECK(near(rig.weights("w"), {-iterated(0.6), 0, 0, 0, iterated(0.8), 0}, 1e-4));
  CHECK(same_bits(rig.weights("zero"), Values(6, 2)));
}

/// The weights, row-major, after a step from zero on a gradient that is given row-major.
template <class Layout>
Values stepped_in(const Values& gradient, int rows, int middle, int last) {
  using View = Kokkos::View<double***, Layout>;
  const View weight("weight", rows, middle, last);
  const View device_gradient("gradient", rows, middle, last);
  const auto host = Kokkos::create_mirror(weight);
  const auto at = [&](int n) -> double& {
    return host(n / (middle * last), n / last % middle, n % last);
  };
  for (int n = 0; n < std::ssize(gradient); ++n) at(n) = gradient[n];
  Kokkos::deep_copy(device_gradient, host);
  Optimizer(Kokkos::DefaultExecutionSpace(), {Group("all", muon).add("w", weight, device_gradient)})
      .step();
  Kokkos::deep_copy(host, weight);
  Values result(gradient.size());
  for (int n = 0; n < std::ssize(result); ++n) result[n] = at(n);
  return result;
}

TEST_CASE("Muon gives element (i, j, k) the same update in either layout", "[rules]") {
  const auto [rows, middle, last] =
      GENERATE(table<int, int, int>({{7, 3, 1}, {3, 1, 7}, {4, 2, 3}, {9, 2, 2}, {1, 2, 3}}));
  const Values gradient = Random(3).values(static_cast<std::size_t>(rows) * middle * last);
  Reference reference(one_group(muon, {{.name = "w",
                                        .weights = Values(gradient.size()),
                                        .type = Type::fp64,
                                        .shape = {rows, middle, last}}}));
  reference.step({{"w", gradient}});
  const Values& expected = reference.tensor("w").state.at(State::master);
  CHECK(near(stepped_in<Kokkos::LayoutLeft>(gradient, rows, middle, last), expected, 1e-9));
  CHECK(near(stepped_in<Kokkos::LayoutRight>(gradient, rows, middle, last), expected, 1e-9));
}

TEST_CASE("Muon repeats to the bit on a long, thin matrix in either layout", "[rules]") {
  // Only a device splits so long a sum, and the sanitizer would take minutes over it.
  const int length = device_memory_is_poisoned() ? 400 : 40'000;
  const Values gradient = Random(4).values(std::size_t{2} * length);
  const auto left = [&] { return stepped_in<Kokkos::LayoutLeft>(gradient, 2, length, 1); };
  const auto right = [&] { return stepped_in<Kokkos::LayoutRight>(gradient, 2, length, 1); };
  CHECK(same_bits(left(), left()));
  CHECK(same_bits(right(), right()));
}

TEST_CASE("Muon refuses vectors, pieces and bad settings by name", "[rules]") {
  const auto build = [](const Muon& rule, const TensorSpec& tensor) {
    return [=] { const Rig rig(one_group(rule, {tensor})); };
  };
  TensorSpec matrix{.name = "w", .weights = Values(4), .shape = {2, 2}};
  CHECK(refused(build(muon, {"bias", Values(4)}), {"bias", "matrix", "muon"}));
  CHECK(refused(build({.momentum = 1}, matrix), {"momentum"}));
  CHECK(refused(build({.ns_steps = 100}, matrix), {"ns_steps"}));
  matrix.options.piece = Piece{{2, 2}};
  CHECK(refused(build(muon, matrix), {"\"w\"", "piece"}));
}

#else

TEST_CASE("Without Kokkos Kernels, Muon is refused with the option that it needs", "[rules]") {
  CHECK(refused([] { const Rig rig(one_group(Muon{}, {})); }, {"FUSESTEP_ENABLE_KOKKOS_KERNELS"}));
}

#endif

}  // namespace
}  // namespace fusestep::test
