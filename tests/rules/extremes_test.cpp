// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"
#include "support/reference.hpp"
#include "support/rig.hpp"
#include "support/tools.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace fusestep::test {
namespace {

TEST_CASE("A masked logit stays infinite", "[rules]") {
  const std::vector<Rule> rules{Adam{.lr = 0.1}, Lion{.lr = 0.1}, ademamix({.lr = 0.1}, 0.9, 0)};
  for (const Rule& rule : rules) {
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
        Problem problem =
            one_group(rule, {{"w", {first, 1, 2}, precision.type, false, {}, 0, {1, 3}}});
        problem.groups[0].options = {.master = master_for(rule, precision)};
        problem.groups[0].keep_average({});
        Rig rig(problem);
        rig.optimizer.set_step_count("w", 1);  // or the first weight would key the random rounding
        for (int step = 0; step < 3; ++step) rig.step({{"w", {0, 1, -0.5}}});
        Values weights = rig.weights("w");
        rig.optimizer.swap_averages();
        CHECK(rig.weights("w")[0] == first);
        return weights;
      };
      Values expected = trained(0);
      expected[0] = -infinity;
      CHECK(same_bits(trained(-infinity), expected));
    }
  }
}

TEST_CASE("Where squares underflow, a step is no larger than in exact arithmetic", "[rules]") {
  const Rule rule = GENERATE(Rule(Adam{.lr = 0.01, .eps = 1e-30}),
                             Rule(Adam{.lr = 0.01, .eps = 1e-30, .amsgrad = true}),
                             Rule(Lamb{.lr = 0.01, .eps = 1e-30}));
  const double first_gradient = GENERATE(1e-18, 1e-24);
  const double later_gradients = GENERATE(0.0, 1e-18);
  const Problem problem =
      one_group(rule, {{"w", {1}, Type::fp32, false, {.use_trust_ratio = false}}});
  Rig rig(problem);
  Reference reference(problem);
  const Values& exact = reference.tensor("w").state.at(State::master);
  for (int step = 0; step < 200; ++step) {
    const Gradients gradients{
        {"w", round_to(Type::fp32, Values{step == 0 ? first_gradient : later_gradients})}};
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

TEST_CASE("The example's rule takes no huge step where squares underflow", "[rules]") {
  Rig rig(one_group(ademamix({.lr = 0.01, .eps = 1e-30}, 0.9, 0), {{"w", {1}}}));
  for (const double gradient : {1e-18, 0.0}) rig.step({{"w", {gradient}}});
  // Exact arithmetic ends at 0.9833.
  CHECK((rig.weights("w")[0] > 0.9833 && rig.weights("w")[0] < 1));
}

TEST_CASE("With eps 0, a weight that never had a gradient stays", "[rules]") {
  const Rule rule =
      GENERATE(Rule(Adam{.lr = 0.25, .eps = 0}), Rule(Adam{.lr = 0.25, .eps = 0, .amsgrad = true}),
               Rule(Lamb{.lr = 0.25, .eps = 0}), ademamix({.lr = 0.25, .eps = 0}, 0.9, 0));
  const Type type = GENERATE(Type::fp32, Type::fp64);
  Rig rig(one_group(rule, {{"w", {1, 1}, type, false, {.use_trust_ratio = false}}}));
  for (int step = 0; step < 2; ++step) rig.step({{"w", {0, 3}}});
  CHECK(near(rig.weights("w"), Values{1, 0.5}));
}

TEST_CASE("With clip_eps 0, gradients in physical units are clipped to the norm", "[rules]") {
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {0}, Type::fp64}}, {.clip_norm = 1e-9, .clip_eps = 0}));
  rig.step({{"w", {0}}});
  CHECK(rig.weights("w") == Values{0});
  rig.step({{"w", {1e-8}}});
  CHECK(near(rig.weights("w"), Values{-1e-9}, 1e-14));
  CHECK(refused([] { Rig(one_group(Sgd{}, {}, {.clip_eps = -1})); }, {"clip_eps is -1"}));
}

TEST_CASE("The report counts the elements that 8 bits cannot hold", "[rules]") {
  const Rule rule = GENERATE(Rule(Adam{}), Rule(Lamb{}));
  // Just outside and well inside the range that docs/precision.md states.
  const auto [small, lost] =
      GENERATE(table<double, std::int64_t>({{1e-5, 4096 - 256}, {1e-3, 0}, {0, 0}}));
  Problem problem = one_group(rule, {{"w", Values(4096, 1)}});
  problem.groups[0].options.moments = Moments::int8;
  Values gradient(4096, small);
  for (std::size_t i = 0; i < gradient.size(); i += 16) gradient[i] = 1;
  Rig rig(problem);
  rig.load({{"w", gradient}});
  for (int step = 0; step < 100; ++step) rig.optimizer.step({.tensor_norms = true});
  CHECK(rig.optimizer.report().tensor_norms.at(0).lost_elements == lost);
  if (small != 1e-3) return;
  const Values weights = rig.weights("w");
  for (const double weight : weights) {
    REQUIRE(std::abs(std::log2((1 - weight) / (1 - weights[0]))) < 1);
  }
}

/// glibc takes all libraries' thread-local data from a thread's stack. OpenBLAS has 60 KiB of it.
std::size_t thread_local_bytes() {
  std::size_t bytes = 0;
  const auto add = [](dl_phdr_info* library, std::size_t /*size*/, void* sum) {
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      if (segment.p_type == PT_TLS) *static_cast<std::size_t*>(sum) += segment.p_memsz;
    }
    return 0;
  };
  dl_iterate_phdr(add, &bytes);
  return bytes;
}

TEST_CASE("Every rule runs on a thread with a stack of 64 KiB", "[rules]") {
  if (device_memory_is_poisoned()) SKIP("the sanitizer's frames are larger");
  const Kokkos::View<double*, Kokkos::HostSpace> wide("wide", 100'000),
      wide_gradient("gradient", 100'000);
  const Kokkos::View<float*, Kokkos::HostSpace> small("small", 1000),
      small_gradient("gradient", 1000);
  Kokkos::deep_copy(wide_gradient, 1);
  Kokkos::deep_copy(small_gradient, 1);
  for (const Rule& rule : all_rules()) {
    Kokkos::deep_copy(wide, 1);
    Kokkos::deep_copy(small, 1);
    GroupSpec spec{"group", rule};
    spec.keep_average({});
    Group group(spec.name, rule, spec.options);
    group.add("wide", wide, wide_gradient).add("small", small, small_gradient);
    Optimizer optimizer(Kokkos::DefaultHostExecutionSpace(), {group});

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    REQUIRE(pthread_attr_setstacksize(&attributes, std::max<std::size_t>(65536, PTHREAD_STACK_MIN) +
                                                       thread_local_bytes()) == 0);
    const auto step = [](void* argument) -> void* {
      static_cast<Optimizer*>(argument)->step();
      static_cast<Optimizer*>(argument)->step({.tensor_norms = true});
      return nullptr;
    };
    pthread_t thread{};
    REQUIRE(pthread_create(&thread, &attributes, step, &optimizer) == 0);
    pthread_join(thread, nullptr);
    pthread_attr_destroy(&attributes);
    CHECK(optimizer.report().steps == 2);
    CHECK((wide(0) < 1 && small(0) < 1));
  }
}

}  // namespace
}  // namespace fusestep::test
