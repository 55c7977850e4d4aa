// SPDX-License-Identifier: Apache-2.0
#include "comm/nccl_stand_in/stand_in.hpp"
#include "exchange/data_parallel.hpp"
#include "planned_step.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <nccl.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <array>
#include <thread>

namespace fusestep::test {
namespace {

using Faults = std::vector<std::string>;

detail::Tuning on_unequal_nodes() {
  return {.block = 4, .bucket = 50, .node_of_rank = [](int rank) { return rank / 3; }};
}

TEST_CASE("NCCL follows the reference within its rules, and gives the bits of MPI") {
  const Unpoisoned unpoisoned;
  const Tuned tuned(on_unequal_nodes());
  const int row = GENERATE(0, 2);
  const bool overlap = GENERATE(false, true);
  const std::int64_t calls = GENERATE(1, 2);
  CAPTURE(row, overlap, calls);
  Random random(1);
  const Problem problem =
      every_precision(random, {37}, {.clip_norm = 1, .accumulation = {.calls = calls}});
  {
    Twin with_mpi(problem, Sharding{.ranks_per_node = row});
    Rig rig(problem,
            Sharding{.ranks_per_node = row, .transport = Transport::nccl, .overlap = overlap});
    for (int call = 0; call < 2; ++call) {
      const RankGradients gradients = random_rank_gradients(random, problem, 1, 0.2);
      REQUIRE(step_on_all_ranks(with_mpi, gradients, Reduction::mean));
      rig.load(gradients[world_rank()]);
      for (const auto& [name, tensor] : rig.tensors) {
        if (world_rank() > 0) rig.optimizer.gradients_ready({name});
      }
      rig.optimizer.step();
    }
    rig.optimizer.wait_for_weights();
    CHECK(same_bits(rig.snapshot_with_report(), with_mpi.snapshot_with_report()));
  }
  const NcclLog log = take_nccl_log();
  CHECK(log.faults.empty());
  CHECK((log.opened == 1 && log.destroyed == 1));
}

TEST_CASE("A bucket is not given to NCCL before all ranks have it") {
  const Unpoisoned unpoisoned;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", Values(100'000)}}),
          Sharding{.transport = Transport::nccl, .overlap = true});
  rig.load({{"w", Values(100'000, 2)}});
  take_nccl_log();
  if (world_rank() != 1) rig.optimizer.gradients_ready({"w"});
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  CHECK(take_nccl_log().sent_bytes == 0);
  MPI_Barrier(MPI_COMM_WORLD);
  rig.optimizer.step();
  rig.optimizer.wait_for_weights();
  CHECK(rig.weights("w") == Values(100'000, -2));
  {
    const Optimizer ended = std::move(rig.optimizer);
  }
  CHECK(take_nccl_log().faults.empty());
}

TEST_CASE("NCCL carries all of the planned bytes") {
  const Unpoisoned unpoisoned;
  const Tuned tuned(on_unequal_nodes());
  {
    Rig rig(one_group(Adam{}, {{"w", Values(500), Type::bf16}}),
            Sharding{.broadcast_weights = false, .transport = Transport::nccl});
    rig.optimizer.step();
  }
  const bench::PlannedStep plan({500}, bench::nodes_of(world_size(), {3}), 0, on_unequal_nodes());
  CHECK(take_nccl_log().sent_bytes == plan.jobs_of(world_rank()).count().bytes);
}

TEST_CASE("When NCCL reports an error on one rank, all abort it and refuse to step") {
  const Unpoisoned unpoisoned;
  {
    Rig rig(one_group(Adam{}, {{"w", Values(100'000)}}),
            Sharding{.transport = Transport::nccl, .overlap = GENERATE(false, true)});
    if (world_rank() == 1) fail_nccl();
    CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, {"rank 1", "remote error"}));
    CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, {"refused", "remote error"}));
  }
  const NcclLog log = take_nccl_log();
  CHECK(log.faults.empty());
  CHECK((log.aborted == 1 && log.destroyed == 0));
}

TEST_CASE("The stand-in notices a swap outside a group, and counts that differ") {
  ncclUniqueId id{{'1'}};
  ncclComm_t comm = nullptr;
  REQUIRE(ncclCommInitRank(&comm, world_size(), id, world_rank()) == ncclSuccess);
  static std::array<char, 8> sent{}, received{};
  const int peer = world_rank() ^ 1;
  ncclGroupStart();
  ncclSend(sent.data(), 4, ncclUint8, peer, comm, nullptr);
  ncclRecv(received.data(), 8, ncclUint8, peer, comm, nullptr);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);

  set_nccl_patience(std::chrono::milliseconds(20));
  CHECK(ncclSend(sent.data(), 8, ncclUint8, peer, comm, nullptr) == ncclInvalidUsage);
  set_nccl_patience(std::chrono::minutes(2));
  CHECK(take_nccl_log().faults ==
        Faults{"a send and its receive differ in count", "a group waits for ever"});
  MPI_Barrier(MPI_COMM_WORLD);
  ncclRecv(received.data(), 8, ncclUint8, peer, comm, nullptr);
  ncclCommAbort(comm);
  take_nccl_log();
}

}  // namespace
}  // namespace fusestep::test
