// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

/// Every kind of tensor, with sizes that leave tails and fill several blocks.
struct Run {
  explicit Run(const Options& options) {
    Random random(15);
    problem = every_kind(random, {3, 421}, options);
    for (int call = 0; call < 4; ++call) calls.push_back(random_gradients(random, problem, 1, 0.1));
  }

  [[nodiscard]] Snapshot with(detail::Tuning tuning, int threads) const {
    tuning.block = 128;
    const Tuned tuned(tuning);
    Rig rig(problem, with_threads(threads));
    for (const Gradients& gradients : calls) rig.step(gradients);
    return rig.snapshot_with_report();
  }

  Problem problem;
  std::vector<Gradients> calls;
};

const Options everything{.clip_norm = 1,
                         .loss_scaling = LossScaling{.initial = 3},
                         .accumulation = {.calls = 2, .mean = true}};

TEST_CASE("The same bits come on 1, 2 and 3 threads and on every instruction set", "[step]") {
  const Run run(GENERATE(Options{.clip_norm = 1}, everything));
  const Snapshot expected = run.with({}, 1);
  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(set);
    if (set != detail::best_instruction_set()) {
      CHECK(same_bits(run.with({.instruction_set = set}, 1), expected));
    }
  }
  if (has_threads) {
    CHECK(same_bits(run.with({}, 2), expected));
    CHECK(same_bits(run.with({}, 3), expected));
  }
}

TEST_CASE("Norms over thousands of blocks are right and the same on any threads", "[step]") {
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Tuned tuned({.block = 4});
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
    CHECK(same_bits(rig.snapshot_with_report(), single.snapshot_with_report()));
  }
}

TEST_CASE("Without norms, the GPU walk gives the CPU walk's bits", "[step]") {
  Run run(GENERATE(Options{}, Options{.accumulation = {.calls = 2, .in_gradient_type = true}}));
  std::erase_if(run.problem.groups,
                [](const GroupSpec& group) { return group.rule.name() == Lamb::rule_name; });
  const int team = has_threads ? 2 : 1;
  CHECK(same_bits(run.with({.gpu_walk_team = team}, team), run.with({}, 1)));
}

TEST_CASE("With norms, the GPU walk follows the reference", "[step]") {
  const Run run(GENERATE(Options{.clip_norm = 1}, everything));
  const int team = has_threads ? 2 : 1;
  const Tuned tuned({.block = 128, .gpu_walk_team = team});
  Twin twin(run.problem, with_threads(team));
  for (std::size_t call = 0; call < 2; ++call) REQUIRE(twin.step_both(run.calls[call]));
}

TEST_CASE("The GPU walk gives the same bits in teams of any size", "[step]") {
  if (!has_threads) SKIP("this Kokkos has no host threads");
  const Run run({.clip_norm = 1});
  const Snapshot expected = run.with({.gpu_walk_team = 1}, 1);
  CHECK(same_bits(run.with({.gpu_walk_team = 2}, 4), expected));
  CHECK(same_bits(run.with({.gpu_walk_team = 3}, 3), expected));
}

}  // namespace
}  // namespace fusestep::test
