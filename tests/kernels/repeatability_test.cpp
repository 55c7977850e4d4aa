// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

/// Every kind of tensor, with sizes that leave tails and fill several chunks.
struct Run {
  explicit Run(const Options& options) {
    Random random(15);
    problem = every_kind(random, {3, 421}, options);
    for (int call = 0; call < 4; ++call) calls.push_back(random_gradients(random, problem, 1, 0.1));
  }

  [[nodiscard]] Readout with(detail::Tuning tuning, int threads) const {
    tuning.chunk_size = 128;
    const Tuned tuned(tuning);
    Rig rig(problem, with_threads(threads));
    for (const Gradients& gradients : calls) rig.step(gradients);
    return rig.readout_with_report();
  }

  Problem problem;
  std::vector<Gradients> calls;
};

const Options everything{.clip_norm = 1,
                         .loss_scaling = LossScaling{.initial = 3},
                         .accumulation = {.calls = 2, .mean = true}};

TEST_CASE("No compiler fuses a product with a sum", "[kernels]") {
  // Each weight is lr * gradient, rounded, so the step must leave exactly 0. A fused multiply-add
  // would leave the rounding error instead.
  const Type type = GENERATE(Type::fp32, Type::fp64);
  const double lr = round_to(type, Values{0.3})[0];
  const Values gradients = round_to(type, Random(16).values(2000));
  Values weights = gradients;
  for (double& weight : weights) weight *= lr;
  Rig rig(one_group(Sgd{.lr = lr}, {{"w", round_to(type, weights), type}}));
  rig.step({{"w", gradients}});
  CHECK(rig.weights("w") == Values(gradients.size()));
}

TEST_CASE("Every instruction set gives the same bits", "[kernels]") {
  if (instruction_sets().size() == 1) SKIP("this processor has one instruction set");
  const Run run(GENERATE(Options{.clip_norm = 1}, everything));
  const Readout expected = run.with({}, 1);
  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(set);
    if (set != detail::best_instruction_set())
      CHECK(same_bits(run.with({.instruction_set = set}, 1), expected));
  }
}

TEST_CASE("The same bits come on 1, 2 and 3 threads", "[kernels]") {
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Run run(GENERATE(Options{.clip_norm = 1}, everything));
  const Readout expected = run.with({}, 1);
  for (const int threads : {2, 3}) CHECK(same_bits(run.with({}, threads), expected));
}

TEST_CASE("Norms over thousands of chunks are right and the same on any threads", "[kernels]") {
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Tuned tuned({.chunk_size = 4});
  Random random(16);
  const Problem problem{
      {random_group(random, "w", Lamb{.lr = 0.1}, {"fp64", Type::fp64}, {20000, 5, 9000})},
      {.clip_norm = 1}};
  const Gradients gradients = random_gradients(random, problem);
  Twin single(problem, with_threads(1));
  CHECK(single.step_both(gradients));
  for (const int threads : {2, 3}) {
    Rig rig(problem, with_threads(threads));
    rig.step(gradients);
    CHECK(same_bits(rig.readout_with_report(), single.readout_with_report()));
  }
}

TEST_CASE("Without norms, the GPU walk gives the CPU walk's bits", "[kernels]") {
  if (!has_gpu_walk) SKIP("this build has no GPU walk");
  Run run(GENERATE(Options{}, Options{.accumulation = {.calls = 2, .in_gradient_type = true}}));
  std::erase_if(run.problem.groups,
                [](const GroupSpec& group) { return group.rule.name() == Lamb::rule_name; });
  const int team = has_threads ? 2 : 1;
  CHECK(same_bits(run.with({.gpu_walk_team = team}, team), run.with({}, 1)));
}

TEST_CASE("With norms, the GPU walk follows the reference", "[kernels]") {
  if (!has_gpu_walk) SKIP("this build has no GPU walk");
  const Run run(GENERATE(Options{.clip_norm = 1}, everything));
  const int team = has_threads ? 2 : 1;
  const Tuned tuned({.chunk_size = 128, .gpu_walk_team = team});
  Twin twin(run.problem, with_threads(team));
  for (std::size_t call = 0; call < 2; ++call) REQUIRE(twin.step_both(run.calls[call]));
}

TEST_CASE("The GPU walk gives the same bits in teams of any size", "[kernels]") {
  if (!has_gpu_walk) SKIP("this build has no GPU walk");
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Run run({.clip_norm = 1});
  const Readout expected = run.with({.gpu_walk_team = 1}, 1);
  CHECK(same_bits(run.with({.gpu_walk_team = 2}, 4), expected));
  CHECK(same_bits(run.with({.gpu_walk_team = 3}, 3), expected));
}

TEST_CASE("A tree of any width adds the chunks' sums to the same bits", "[kernels]") {
  Random random(22);
  const Precision fp32{"fp32", Type::fp32};
  Problem problem{{random_group(random, "lamb", Lamb{.lr = 0.1}, fp32, {7, 1300, 0, 64, 2100}),
                   random_group(random, "adam", Adam{}, {"fp64", Type::fp64}, {500})},
                  {.clip_norm = 1}};
  if (FUSESTEP_HAS_KOKKOS_KERNELS) {
    problem.groups.push_back(random_matrices(random, "muon", Muon{}, fp32, {{9, 40}}));
  }
  const Gradients gradients = random_gradients(random, problem);
  Gradients overflowing = gradients;
  overflowing.at("lamb.4")[1000] = infinity;
  // The GPU walk is asked for, as the CPU walk takes the smaller of these tensors through LAMB on
  // one thread, without the tree of sums.
  const auto run = [&](std::int64_t fan_in) {
    const Tuned tuned({.chunk_size = 16, .gpu_walk_team = 1, .fan_in = fan_in});
    Twin twin(problem);
    CHECK(twin.step_both(gradients));
    const Readout readout = twin.readout_with_report();
    twin.step(overflowing);
    CHECK(twin.optimizer.report().non_finite_tensor == "lamb.4");
    return readout;
  };
  const Readout expected = run(1024);
  for (const std::int64_t fan_in : {2, 3, 16}) CHECK(same_bits(run(fan_in), expected));
}

/// Tensors that fill whole turns of a team and end in a tail, `offset` elements off alignment.
Problem long_tensors(std::size_t offset, const Options& options) {
  Random random(23);
  Problem problem = every_precision(random, {4096 + 1029}, options);
  for (GroupSpec& group : every_coded_kind(random).groups) problem.groups.push_back(group);
  if (FUSESTEP_HAS_KOKKOS_KERNELS) {  // whose odd size leaves its result misaligned
    problem.groups.push_back(
        random_matrices(random, "muon", Muon{}, {"fp32", Type::fp32}, {{33, 35}}));
  }
  for (GroupSpec& group : problem.groups) {
    for (TensorSpec& tensor : group.tensors) tensor.offset = offset;
  }
  return problem;
}

TEST_CASE("The GPU walk gives aligned and misaligned tensors the reference's result", "[kernels]") {
  if (!has_gpu_walk) SKIP("this build has no GPU walk");
  const Tuned tuned({.gpu_walk_team = 1});
  const auto run = [](std::size_t offset) {
    const Problem problem = long_tensors(offset, {.clip_norm = 1});
    Random random(24);
    Twin twin(problem);
    for (int step = 0; step < 2; ++step) CHECK(twin.step_both(random_gradients(random, problem)));
    return twin.readout_with_report();
  };
  CHECK(same_bits(run(1), run(0)));
}

/// Three steps of Lion in Space, with random rounding of both the weights and an 8-bit moment.
template <class Space>
Readout rounded_at_random(int gpu_walk_team) {
  const Tuned tuned({.gpu_walk_team = gpu_walk_team});
  constexpr std::size_t size = 8192 + 4096 + 37;
  const Kokkos::View<BFloat16*, Space> weight("weight", size);
  const Kokkos::View<float*, Space> gradient("gradient", size);
  const GroupOptions options{.master = Master::stochastic_rounding, .moments = Moments::int8};
  Optimizer optimizer(Space(), {Group("g", Lion{.lr = 1e-3}, options).add("w", weight, gradient)});
  Random random(25);
  for (int step = 0; step < 3; ++step) {
    Values values(size);
    for (double& value : values)
      value = std::ldexp(random.uniform(-1, 1), -static_cast<int>(random.below(20)));
    Array(gradient).write(values);
    optimizer.step();
  }
  optimizer.read_state("w", State::first_moment, gradient);
  return {{"weight", Array(weight).read()}, {"moment", Array(gradient).read()}};
}

TEST_CASE("A team rounds weights and 8-bit moments as one CPU thread does", "[kernels]") {
  if (!has_gpu_walk) SKIP("this build has no GPU walk");
  CHECK(same_bits(rounded_at_random<Kokkos::DefaultExecutionSpace>(1),
                  rounded_at_random<Kokkos::DefaultHostExecutionSpace>(0)));
}

}  // namespace
}  // namespace fusestep::test
