// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

TEST_CASE("A sharded run goes back to a snapshot, from inside a window too", "[exchange]") {
  const Tuned tuned({.chunk_size = 16, .bucket = 600});
  const Unpoisoned unpoisoned;
  Random random(1);
  const Problem problem = every_family(random, {.clip_norm = 1, .accumulation = {.calls = 2}});
  Sharding sharding = GENERATE(Sharding{}, Sharding{.reduce_each_call = true});
  sharding.overlap = sharding.reduce_each_call;
  Random own(2 + world_rank());
  const Gradients first = random_gradients(own, problem, 1, 0.2);
  const Gradients second = random_gradients(own, problem, 1, 0.2);
  Rig rig(problem, sharding);
  const auto train = [&](std::initializer_list<const Gradients*> calls) {
    for (const Gradients* gradients : calls) rig.step(*gradients);
    rig.optimizer.wait_for_weights();
    return rig.readout_with_report();
  };
  const Readout then = train({&first, &second, &second});
  const Snapshot snapshot = rig.optimizer.snapshot();
  const Readout later = train({&first, &first, &second});
  rig.step(first);
  rig.step(first);
  rig.optimizer.restore(snapshot);
  CHECK(same_bits(rig.readout_with_report(), then));
  CHECK(same_bits(train({&first, &first, &second}), later));
}

TEST_CASE("Ranks that restore different snapshots are refused", "[exchange]") {
  if (world_size() == 1) return;
  Rig rig(one_group(Adam{}, {{"w", Values(9, 1)}}), Sharding{});
  const Snapshot snapshots[]{rig.optimizer.snapshot(), rig.optimizer.snapshot()};
  CHECK(refused_on_all_ranks([&] { rig.optimizer.restore(snapshots[world_rank() % 2]); },
                             {"snapshot's number"}));
}

}  // namespace
}  // namespace fusestep::test
