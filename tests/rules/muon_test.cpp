// SPDX-License-Identifier: Apache-2.0
#include "support/tools.hpp"
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

#if FUSESTEP_HAS_KOKKOS_KERNELS

const Muon muon{.lr = 0.02, .weight_decay = 0.1};

/// Returns the singular value `x` after `steps` Newton-Schulz iterations.
double iterated(double x, int steps) {
  for (int step = 0; step < steps; ++step) {
    x = 3.4445 * x - 4.775 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
  }
  return x;
}

TEST_CASE("Muon follows the reference for every shape and precision, beside Adam", "[rules]") {
  const int team = GENERATE(from_range(walks()));
  const Tuned tuned({.chunk_size = 16, .gpu_walk_team = team});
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

TEST_CASE("Muon takes each iteration's coefficients from its schedule", "[rules]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  Muon rule{.lr = 0.02,
            .ns_a = 1.875,
            .ns_b = -1.25,
            .ns_c = 0.375,
            .ns_steps = GENERATE(4, 19),
            .ns_schedule = {{4, -6, 2.5}, {3, -3.25, 1.25}, {}, {1.5, -0.5, 0}}};
  rule.ns_schedule[15][0] = 0.9;
  Random random(5);
  const Problem problem{
      {random_matrices(random, "w", rule, all_precisions()[1], {{4, 9}, {5, 5}})}};
  Twin twin(problem);
  CHECK(twin.step_both(random_gradients(random, problem)));
  rule.ns_schedule[7][2] = infinity;
  CHECK(refused([&] { twin.optimizer.set_rule("w", rule); }, {"ns_schedule[07][2]"}));
}

TEST_CASE("A matrix has the same bits alone and in a batch, on any threads", "[rules]") {
  const int team = GENERATE(from_range(walks()));
  const Tuned tuned({.gpu_walk_team = team});
  Random random(6);
  const Problem problem{{random_matrices(random, "w", muon, all_precisions()[0],
                                         {{7, 19}, {19, 7}, {7, 19}, {19, 7}, {7, 19}})}};
  const Gradients gradients = random_gradients(random, problem);
  Twin batch(problem, with_threads(3));
  const auto kernels = watch([&] { CHECK(batch.step_both(gradients)); }).kernels;
  // Each of two shapes has two rounds of two iterations, and one of one. With a BLAS, one launch
  // gives each thread whole matrices.
  const auto count = [&](const char* word) {
    return std::ranges::count_if(
        kernels, [&](const std::string& label) { return label.find(word) != std::string::npos; });
  };
  CHECK((count("product") == std::int64_t{2} * (7 + 7 + 3) || count("linalg") <= 2));
  for (const TensorSpec& tensor : problem.groups[0].tensors) {
    Rig alone(one_group(muon, {tensor}), with_threads(1));
    alone.step({{tensor.name, gradients.at(tensor.name)}});
    CHECK(same_bits(alone.weights(tensor.name), batch.weights(tensor.name)));
  }
}

// Row i is a multiple of row i of a Hadamard matrix, so that the result is known without products.
TEST_CASE("Muon is right for matrices of several tiles", "[rules]") {
  if (FUSESTEP_HAS_BLAS == 0) SKIP("only a BLAS is given tiles");
  const int side = GENERATE(200, 790);
  const bool is_wide = GENERATE(true, false);
  if (side > 256 && !is_wide) return;
  const int length = is_wide ? 1024 : 256;
  const Values singular = Random(7).values(static_cast<std::size_t>(side));
  const auto matrix_of = [&](const Values& values) {
    const Kokkos::View<float**, Kokkos::LayoutRight, Kokkos::HostSpace> matrix(
        "matrix", is_wide ? side : length, is_wide ? length : side);
    for (int i = 0; i < side; ++i) {
      for (int j = 0; j < length; ++j) {
        const double sign = std::popcount(static_cast<unsigned>(i & j)) % 2 == 0 ? 1 : -1;
        matrix.data()[is_wide ? i * length + j : j * side + i] =
            float(sign * values[i] / std::sqrt(length));
      }
    }
    return matrix;
  };
  // A reflection mixes the rows, so that the Gram matrix is full.
  const auto mixed = [&](const Values& values) {
    const auto matrix = matrix_of(values);
    for (int j = 0; j < length; ++j) {
      float* line = matrix.data() + (is_wide ? j : j * side);
      const int stride = is_wide ? length : 1;
      double sum = 0;
      for (int i = 0; i < side; ++i) sum += line[i * stride];
      for (int i = 0; i < side; ++i) line[i * stride] -= float(2 * sum / side);
    }
    return matrix;
  };
  const auto weight = matrix_of(Values(singular.size()));
  const Products products = GENERATE(Products::full, Products::bfloat16);
  const Muon rule{.lr = 1, .ns_steps = 3, .adjust_lr = RateAdjustment::none, .products = products};
  Optimizer(Kokkos::DefaultHostExecutionSpace(),
            {Group("g", rule).add("w", weight, mixed(singular))})
      .step();

  const double norm =
      std::sqrt(std::inner_product(singular.begin(), singular.end(), singular.begin(), 0.0));
  Values expected = singular;
  for (double& x : expected) x = -iterated(x / norm, 3);
  const auto wanted = mixed(expected);
  double furthest = 0;
  for (std::size_t i = 0; i < weight.size(); ++i) {
    const double distance = std::abs(weight.data()[i] - wanted.data()[i]);
    furthest = distance <= furthest ? furthest : std::isnan(distance) ? infinity : distance;
  }
  // bf16 has 8 bits, and the elements are about 1 / sqrt(length).
  CHECK(furthest < (products == Products::full ? 1e-5 : 0.1 / std::sqrt(length)));
  if (products == Products::bfloat16) CHECK(furthest > 1e-5);
}

TEST_CASE("Muon's bf16 products are near the reference, and fp64 weights never get them",
          "[rules]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const Muon rule{.lr = 1, .products = Products::bfloat16};
  const Gradients gradients{{"w", round_to(Type::fp32, Random(8).values(std::size_t{20} * 30))}};
  for (const Type type : {Type::fp32, Type::fp64}) {
    const Problem problem =
        one_group(rule, {{.name = "w", .weights = Values(600), .type = type, .shape = {20, 30}}});
    Rig rig(problem);
    Reference reference(problem);
    rig.step(gradients);
    reference.step(gradients);
    const Values& expected = reference.tensor("w").state.at(State::master);
    const Values found = rig.weights("w");
    CHECK(within(found, expected, Values(600, type == Type::fp64 ? 1e-12 : 0.02)));
    CHECK(bool(same_bits(found, round_to(Type::bf16, found))) == (type == Type::fp32));
  }
}

TEST_CASE("Muon brings a diagonal gradient's entries near 1, and leaves zeros", "[rules]") {
  Rig rig(one_group(Muon{.lr = 1}, {{.name = "w", .weights = Values(6), .shape = {2, 3}},
                                    {.name = "zero", .weights = Values(6, 2), .shape = {3, 2}}}));
  rig.step({{"w", {3, 0, 0, 0, -4, 0}}, {"zero", Values(6)}});
  CHECK(near(rig.weights("w"), {-iterated(0.6, 5), 0, 0, 0, iterated(0.8, 5), 0}, 1e-4));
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
  Optimizer(Kokkos::DefaultExecutionSpace(),
            {Group("all", muon).add("w", weight, device_gradient, {.matrices = Matrices::filter})})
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
