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

Problem with_bf16_moments(const Rule& rule, std::size_t size, Type type = Type::fp32) {
  return with_moments(one_group(rule, {{"w", Values(size), type}}), Moments::bfloat16);
}

TEST_CASE("bf16 moments follow the reference for every rule and precision", "[formats]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  Random random(1);
  Problem problem = every_kind(random, {3, 75}, {.clip_norm = 9});
  if (FUSESTEP_HAS_KOKKOS_KERNELS) {
    problem.groups.push_back(
        random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[8], {{9, 8}}));
  }
  problem = with_moments(problem, Moments::bfloat16);
  Twin twin(problem);
  for (int call = 0; call < 3; ++call) {
    CAPTURE(call);
    REQUIRE(twin.step_both(random_gradients(random, problem, 1, 0.1)));
  }
}

TEST_CASE("A bf16 second moment stays within 3% of the true one, rising and falling", "[formats]") {
  constexpr std::size_t size = 256;
  constexpr double beta2 = 0.999;
  Rig rig(with_bf16_moments(Adam{.beta2 = beta2}, size));
  Random random(2);
  Values exact(size);
  for (const double scale : {1.0, 1.0, 1.0, 0.1, 0.1, 0.0}) {
    const Values gradient = round_to(Type::fp32, random.values(size, scale));
    rig.load({{"w", gradient}});
    for (int step = 0; step < 500; ++step) rig.optimizer.step();

    const Values found = rig.state("w", State::second_moment);
    const double kept = std::pow(beta2, 500);
    double error = 0;
    double distance = 0;
    for (std::size_t i = 0; i < size; ++i) {
      exact[i] = kept * exact[i] + (1 - kept) * gradient[i] * gradient[i];
      error += (found[i] / exact[i] - 1) / size;
      distance += std::abs(found[i] / exact[i] - 1) / size;
    }
    CAPTURE(scale);
    CHECK(std::abs(error) < 0.03);
    // Rounding to nearest would leave the moment where it was, 65% too high after one round.
    CHECK(distance < 0.1);
  }
}

TEST_CASE("bf16 moments take two bytes each, and fp64 tensors keep theirs whole", "[formats]") {
  constexpr std::size_t count = 100'000;
  const Model model(with_bf16_moments(Adam{}, count));
  const Activity activity =
      watch([&] { Optimizer(Kokkos::DefaultExecutionSpace(), model.groups).step(); });
  CHECK(activity.peak_bytes >= 4.0 * count);
  CHECK(activity.peak_bytes <= 4.1 * count);

  const Values fine(5, 1 + 0x1p-20);
  for (const Type type : {Type::fp32, Type::fp64}) {
    Rig rig(with_bf16_moments(Adam{}, fine.size(), type));
    rig.write_state("w", State::first_moment, fine);
    CHECK(rig.first_moment("w") == (type == Type::fp64 ? fine : Values(5, 1)));
  }
}

}  // namespace
}  // namespace fusestep::test
