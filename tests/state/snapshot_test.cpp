// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tools.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

void train(Rig& rig, const Problem& problem, int first, int last) {
  for (int call = first; call < last; ++call) {
    Random random(static_cast<std::uint64_t>(call));
    rig.step(random_gradients(random, problem, 1, 0.2));
  }
}

TEST_CASE("A restored run goes on as if nothing had come between", "[state]") {
  Random random(1);
  const Options busy{.clip_norm = 1,
                     .loss_scaling = LossScaling{.initial = 4, .interval = 1},
                     .accumulation = {.calls = 2}};
  const Problem problem = spaced(every_family(random, GENERATE_COPY(Options{}, busy)),
                                 GENERATE(Spacing::dense, Spacing::ghost_cells), Spacing::dense);
  const int taken_after = GENERATE(0, 3, 4);
  Rig rig(problem);
  Rig straight(problem);
  for (Rig* each : {&rig, &straight}) train(*each, problem, 0, taken_after);
  const Snapshot snapshot = rig.optimizer.snapshot();
  const Readout then = straight.readout_with_report();
  train(straight, problem, taken_after, 8);

  for (const double size : {1.0, not_a_number}) {
    for (int call = 0; call < 3; ++call) rig.step(random_gradients(random, problem, size));
    rig.optimizer.restore(snapshot);
    CHECK(same_bits(rig.readout_with_report(), then));
    train(rig, problem, taken_after, 8);
    CHECK(same_bits(rig.readout_with_report(), straight.readout_with_report()));
  }
  CHECK(rig.guards_intact());
}

TEST_CASE("A snapshot is overwritten in its own memory, and leaves the settings", "[state]") {
  Rig rig(one_group(Sgd{.lr = 1, .momentum = 0.5}, {{"w", Values(5000)}}));
  Snapshot snapshot = rig.optimizer.snapshot();
  rig.step({{"w", Values(5000, 1)}});
  CHECK(watch([&] { rig.optimizer.snapshot(snapshot); }).peak_bytes < 5000);
  rig.optimizer.step();
  rig.optimizer.set_learning_rate("group", 2);
  rig.optimizer.restore(snapshot);
  rig.optimizer.step();
  CHECK(rig.weights("w") == Values(5000, -1 - 2 * 1.5));
}

TEST_CASE("A snapshot that does not fit is refused, and nothing changes", "[state]") {
  Problem problem = one_group(Adam{}, {{"w", {1, 2}}});
  problem.groups[0].options.average = Average{};
  Rig rig(problem);
  Snapshot snapshot = rig.optimizer.snapshot();
  rig.step({{"w", {1, 1}}});
  const Readout before = rig.readout();
  const Snapshot foreign = Rig(problem).optimizer.snapshot();
  CHECK(refused([&] { rig.optimizer.restore(foreign); }, {"another optimizer"}));
  CHECK(refused([&] { rig.optimizer.restore(Snapshot()); }, {"empty"}));
  rig.optimizer.swap_averages();
  CHECK(refused([&] { rig.optimizer.restore(snapshot); }, {"swap_averages"}));
  CHECK(refused([&] { rig.optimizer.snapshot(snapshot); }, {"swap_averages"}));
  rig.optimizer.swap_averages();
  CHECK(same_bits(rig.readout(), before));

  rig.optimizer.add_group(rig.add({"later", Lion{}, {{"v", {3}}}}));
  CHECK(refused([&] { rig.optimizer.restore(snapshot); }, {"a group was added"}));
  rig.optimizer.snapshot(snapshot);
  rig.step({{"v", {1}}});
  rig.optimizer.restore(snapshot);
  CHECK(rig.weights("v") == Values{3});
}

}  // namespace
}  // namespace fusestep::test
