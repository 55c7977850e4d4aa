// SPDX-License-Identifier: Apache-2.0
// These need ranks that NCCL can join, or its stand-in.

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

TEST_CASE("By default NCCL carries all gradients and weights, and MPI none", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Model model(one_group(Sgd{.lr = 1}, {{"w", Values(100'000)}}));
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(), model.groups, {},
                      {.comm = MPI_COMM_WORLD, .reduction = Reduction::sum});
  model.tensors.at("w").gradient.write(Values(100'000, 1));
  const Traffic traffic = traffic_of([&] { optimizer.step(); });
  CHECK(traffic.sends.empty());
  CHECK(model.tensors.at("w").weight.read() == Values(100'000, -world_size()));
}

TEST_CASE("NCCL follows the reference, and overlap changes no bit", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 4, .bucket = 2});
  const int row = GENERATE(0, 1, 2);
  const std::int64_t calls = GENERATE(1, 2);
  const bool each_call = GENERATE(false, true);
  if (row == 2 && world_size() % 2 != 0) return;
  CAPTURE(row, calls, each_call);
  Random random(1);
  Problem problem =
      every_precision(random, {137, 3}, {.clip_norm = 1, .accumulation = {.calls = calls}});
#if FUSESTEP_HAS_KOKKOS_KERNELS
  problem.groups.push_back(
      random_matrices(random, "muon", Muon{}, all_precisions()[0], {{9, 4}, {3, 8}}));
#endif
  Sharding sharding{
      .ranks_per_node = row, .transport = Transport::nccl, .reduce_each_call = each_call};
  Twin twin(problem, sharding);
  sharding.overlap = true;
  Rig rig(problem, sharding);
  for (int call = 0; call < 2; ++call) {
    const RankGradients gradients =
        random_rank_gradients(random, problem, 1, 0.2, open_window(twin));
    REQUIRE(step_on_all_ranks(twin, gradients, Reduction::mean));
    rig.load(gradients[world_rank()]);
    for (const auto& [name, tensor] : rig.tensors) {
      if (world_rank() > 0) rig.optimizer.gradients_ready({name});
    }
    rig.optimizer.step();
    rig.optimizer.wait_for_weights();  // two communicators must not work at once
  }
  CHECK(same_bits(rig.readout_with_report(), twin.readout_with_report()));
}

TEST_CASE("NCCL serves blocks that only some ranks share", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 4, .bucket = 1});
  const int holders = world_size() % 2 == 0 ? 2 : world_size();
  const int block = world_rank() / holders;
  const TensorOptions piece{.piece = Piece{{100 * world_size() / holders}, 100 * block}};
  Rig rig(one_group(Sgd{.lr = 1}, {{"whole", Values(50)},
                                   {.name = "field", .weights = Values(100), .options = piece}}),
          Sharding{.reduction = Reduction::sum, .transport = Transport::nccl});
  rig.step({{"whole", Values(50, 1)}, {"field", Values(100, 1 + block)}});
  CHECK(rig.weights("whole") == Values(50, -world_size()));
  CHECK(rig.weights("field") == Values(100, -holders * (1 + block)));
}

#if FUSESTEP_HAS_HDF5
TEST_CASE("Over NCCL, a resumed run has the bits of an unbroken one", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 4, .bucket = 2});
  Random random(2);
  const Problem problem = every_precision(random, {137}, {.clip_norm = 1});
  const Sharding sharding{.transport = Transport::nccl};
  const std::string path = "nccl_on_" + std::to_string(world_size()) + "_ranks.h5";
  Rig unbroken(problem, sharding);
  unbroken.step(random_rank_gradients(random, problem)[world_rank()]);
  save(unbroken.optimizer, path);
  Rig resumed(problem, sharding);
  load(resumed.optimizer, path);
  const Gradients gradients = random_rank_gradients(random, problem)[world_rank()];
  unbroken.step(gradients);
  resumed.step(gradients);
  CHECK(same_bits(resumed.readout_with_report(), unbroken.readout_with_report()));
  if (world_rank() == 0) std::filesystem::remove(path);
}
#endif

}  // namespace
}  // namespace fusestep::test
