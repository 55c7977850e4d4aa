// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

bool all_gradients_are_zero(const Rig& rig) {
  return std::ranges::all_of(rig.tensors, [](const auto& entry) {
    const Array& gradient = entry.second.gradient;
    return same_bits(gradient.read(), Values(gradient.size())).difference.empty();
  });
}

TEST_CASE("A step with zero_grad is the same step, followed by zero_grad", "[step]") {
  const Tuned tuned({.chunk_size = 64, .gpu_walk_team = GENERATE(from_range(walks()))});
  const auto [calls, spacing] = GENERATE(table<std::int64_t, Spacing>(
      {{1, Spacing::dense}, {2, Spacing::dense}, {1, Spacing::one_component}}));
  Random random(1);
  Problem problem = every_precision(random, {3, 150}, {.clip_norm = 5, .accumulation = {calls}});
  if (FUSESTEP_HAS_KOKKOS_KERNELS) {
    problem.groups.push_back(
        random_matrices(random, "muon", Muon{}, all_precisions()[0], {{9, 8}}));
  }
  problem = spaced(problem, Spacing::dense, spacing);
  Rig plain(problem);
  Rig zeroing(problem);
  for (int call = 0; call < 5; ++call) {
    CAPTURE(calls, call);
    Gradients gradients = random_gradients(random, problem, 1, 0.2);
    if (call == 1) gradients.begin()->second[0] = infinity;
    plain.step(gradients, {.tensor_norms = call == 3});
    if (call == 2) {
      zeroing.load(gradients);
      zeroing.optimizer.measure({.zero_grad = true});
      CHECK(zeroing.gradients_are(gradients));
      zeroing.optimizer.apply();
    } else {
      zeroing.step(gradients, {.tensor_norms = call == 3, .zero_grad = true});
    }
    CHECK(all_gradients_are_zero(zeroing));
    REQUIRE(same_bits(zeroing.readout_with_report(), plain.readout_with_report()));
  }
  CHECK(zeroing.guards_intact());
}

TEST_CASE("zero_grad in a step launches no kernel of its own", "[step]") {
  Random random(2);
  Rig rig(every_precision(random, {40}, {.accumulation = {GENERATE(1, 2)}}));
  rig.optimizer.step();
  const Activity plain = watch([&] { rig.optimizer.step(); });
  CHECK(watch([&] { rig.optimizer.step({.zero_grad = true}); }).kernels == plain.kernels);
}

TEST_CASE("Tensors that share a gradient both see it before it is zeroed", "[step]") {
  const Array first(Type::fp32, {1, 2});
  const Array second(Type::fp32, {3, 4});
  const Array shared(Type::fp32, {0, 0});
  const Array own(Type::fp32, {0, 0});
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {Group("g", Sgd{.lr = 1})
                                                            .add("a", first.view(), shared.view())
                                                            .add("b", second.view(), own.view())});
  optimizer.step({.zero_grad = true});
  optimizer.rebind("b", {}, shared.view());
  shared.write({1, 1});
  optimizer.step({.zero_grad = true});
  CHECK(first.read() == Values{0, 1});
  CHECK(second.read() == Values{2, 3});
  CHECK(shared.read() == Values{0, 0});
}

TEST_CASE("A step that would zero a const gradient is refused, and changes nothing", "[step]") {
  const Array weight(Type::fp32, {1, 2});
  const Kokkos::View<const float*> gradient = Kokkos::View<float*>("gradient", 2);
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(),
                      {Group("g", Sgd{}).add("w", weight.view(), gradient)});
  CHECK(refused([&] { optimizer.step({.zero_grad = true}); }, {"\"w\"", "const", "zero_grad"}));
  CHECK(optimizer.report().steps == 0);
}

}  // namespace
}  // namespace fusestep::test
