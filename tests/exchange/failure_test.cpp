// SPDX-License-Identifier: Apache-2.0
// An optimizer whose exchange has failed keeps its buffers for ever, so these run apart.

#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fusestep/fusestep.hpp>

#include <filesystem>

namespace fusestep::test {
namespace {

Problem problem_to_fail() {
  Random random(1);
  return {{random_group(random, "w", Adam{.lr = 0.1}, {"", Type::fp32}, {200, 9})}};
}

TEST_CASE("A failed transfer on one rank leaves no request live, and all refuse to step",
          "[failure]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 4, .bucket = 40});
  const bool overlap = GENERATE(false, true);
  const auto [function, in_reduction] = GENERATE(table<std::string, bool>(
      {{"MPI_Isend", true}, {"MPI_Irecv", false}, {"MPI_Waitall", true}, {"MPI_Waitall", false}}));
  CAPTURE(overlap, function, in_reduction);
  const Problem problem = problem_to_fail();
  Random random(2);
  const Gradients gradients = random_rank_gradients(random, problem)[world_rank()];

  Rig sound(problem, Sharding{});
  const Readout before = sound.readout();
  const Traffic traffic = traffic_of([&] { sound.step(gradients); });
  const auto calls = function == "MPI_Waitall" ? traffic.waits : std::ssize(traffic.receives);

  Rig rig(problem, Sharding{.overlap = overlap});
  const int last = world_size() - 1;
  if (world_rank() == last) fail_mpi_call(function, in_reduction ? 1 : static_cast<int>(calls - 2));
  const std::string error = error_of([&] {
    rig.step(gradients);
    rig.optimizer.wait_for_weights();
  });
  const std::vector<std::string> cause{function, "rank " + std::to_string(last)};
  // A rank that already has all its weights hears of it at its next call.
  if (in_reduction || world_rank() == last) CHECK(mentions(error, cause));
  CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, cause));
  CHECK(live_requests() == 0);

#if FUSESTEP_HAS_HDF5
  const std::string path = "failure_on_" + std::to_string(world_size()) + "_ranks.h5";
  save(rig.optimizer, path);
  Rig restarted(problem, Sharding{});
  load(restarted.optimizer, path);
  CHECK(same_bits(restarted.readout(), in_reduction ? before : sound.readout()));
  if (world_rank() == 0) std::filesystem::remove(path);
#endif
}

#if FUSESTEP_HAS_HDF5
TEST_CASE("After a failed transfer, a save holds the state from before the open window",
          "[failure]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 40});
  Problem problem = problem_to_fail();
  problem.options.accumulation.calls = 2;
  Random random(3);
  const Gradients gradients = random_rank_gradients(random, problem)[world_rank()];
  Rig sound(problem, Sharding{});
  Rig rig(problem, Sharding{});
  for (int call = 0; call < 3; ++call) rig.step(gradients);
  if (world_rank() == 0) fail_mpi_call("MPI_Isend", 1);
  CHECK(refused_on_all_ranks([&] { rig.step(gradients); }, {"MPI_Isend"}));

  const std::string path = "window_on_" + std::to_string(world_size()) + "_ranks.h5";
  save(rig.optimizer, path);
  Rig restarted(problem, Sharding{});
  load(restarted.optimizer, path);
  for (int call = 0; call < 2; ++call) restarted.step(gradients);
  for (int call = 0; call < 4; ++call) sound.step(gradients);
  CHECK(same_bits(restarted.readout(), sound.readout()));
  if (world_rank() == 0) std::filesystem::remove(path);
}
#endif

TEST_CASE("After a failed all-reduce, the optimizer refuses to step", "[failure]") {
  Rig rig(problem_to_fail(), Sharding{});
  const std::string function = GENERATE("MPI_Iallreduce", "MPI_Allreduce");
  fail_mpi_call(function, 0);
  CHECK(refused([&] { rig.optimizer.step(); }, {function}));
  CHECK(refused([&] { rig.optimizer.step(); }, {"refused", function}));
  CHECK(live_requests() == 0);
}

}  // namespace
}  // namespace fusestep::test
