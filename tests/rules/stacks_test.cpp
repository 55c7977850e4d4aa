// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <fusestep/config.hpp>

namespace fusestep::test {
namespace {

#if FUSESTEP_HAS_KOKKOS_KERNELS

std::vector<Rule> matrix_rules() {
  std::vector<Rule> rules{Muon{.lr = 0.1, .adjust_lr = RateAdjustment::match_rms_adamw}};
  if (FUSESTEP_HAS_LAPACK)
    rules.emplace_back(Soap{.lr = 0.1, .eps = 1e-3, .precondition_frequency = 2});
  return rules;
}

/// Three matrices of 5 by 4, of very different sizes, one after another and row-major.
Values stack_gradient(int step) {
  Values values = Random(step + 1).values(60);
  for (std::size_t k = 0; k < values.size(); ++k) values[k] *= k < 20 ? 1 : k < 40 ? 100 : 0.01;
  return values;
}

template <class Layout>
Values stepped_as_stack(const Rule& rule, Matrices matrices) {
  const bool is_last = matrices == Matrices::stack_last;
  const Kokkos::View<double***, Layout> weight("weight", is_last ? 5 : 3, is_last ? 4 : 5,
                                               is_last ? 3 : 4);
  const auto gradient = Kokkos::create_mirror(Kokkos::DefaultExecutionSpace(), weight);
  const auto host = Kokkos::create_mirror(weight);
  const auto at = [&](int n) -> double& {
    return is_last ? host(n / 4 % 5, n % 4, n / 20) : host(n / 20, n / 4 % 5, n % 4);
  };
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(),
                      {Group("all", rule).add("w", weight, gradient, {.matrices = matrices})});
  for (int step = 0; step < 3; ++step) {
    for (int n = 0; const double value : stack_gradient(step)) at(n++) = value;
    Kokkos::deep_copy(gradient, host);
    optimizer.step();
  }
  Kokkos::deep_copy(host, weight);
  Values result(60);
  for (int n = 0; n < 60; ++n) result[n] = at(n);
  return result;
}

TEST_CASE("each matrix of a stack moves as it would alone, in any layout", "[rules]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  const Rule rule = GENERATE(from_range(matrix_rules()));
  Values expected;
  for (std::ptrdiff_t first = 0; first < 60; first += 20) {
    Rig alone(one_group(
        rule, {{.name = "w", .weights = Values(20), .type = Type::fp64, .shape = {5, 4}}}));
    for (int step = 0; step < 3; ++step) {
      const Values all = stack_gradient(step);
      alone.step({{"w", Values(all.begin() + first, all.begin() + first + 20)}});
    }
    for (const double value : alone.weights("w")) expected.push_back(value);
  }
  CHECK(same_bits(stepped_as_stack<Kokkos::LayoutRight>(rule, Matrices::stack), expected));
  const Values tolerance(60, 1e-9);
  for (const Matrices matrices : {Matrices::stack, Matrices::stack_last}) {
    CHECK(within(stepped_as_stack<Kokkos::LayoutLeft>(rule, matrices), expected, tolerance));
    CHECK(within(stepped_as_stack<Kokkos::LayoutRight>(rule, matrices), expected, tolerance));
  }
}

TEST_CASE("three axes must be called a stack or a filter, and four are a filter", "[rules]") {
  const Rule rule = GENERATE(from_range(matrix_rules()));
  const Gradients gradients{{"w", stack_gradient(0)}};
  const auto stepped = [&](const Shape& shape, Matrices matrices) {
    Rig rig(one_group(
        rule,
        {{.name = "w", .weights = Values(60), .options = {.matrices = matrices}, .shape = shape}}));
    rig.step(gradients);
    return rig.weights("w");
  };
  CHECK(refused([&] { stepped({3, 5, 4}, Matrices::automatic); },
                {"\"w\"", "(3, 5, 4)", "stack", "filter"}));
  const Values as_one = stepped({3, 20}, Matrices::stack);
  CHECK(same_bits(stepped({3, 5, 4}, Matrices::filter), as_one));
  CHECK(same_bits(stepped({3, 5, 2, 2}, Matrices::automatic), as_one));
  CHECK(same_bits(stepped({1, 3, 5, 4}, Matrices::stack), stepped({3, 5, 4}, Matrices::stack)));
}

#endif

}  // namespace
}  // namespace fusestep::test
