// SPDX-License-Identifier: Apache-2.0
// What the library asks of NCCL, as its stand-in sees it.

#include "comm/mpi_channel.hpp"
#include "comm/nccl_link.hpp"
#include "comm/nccl_stand_in/stand_in.hpp"
#include "device/device.hpp"
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <nccl.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fusestep/config.hpp>

#include <array>
#include <cstdlib>
#include <thread>

namespace fusestep::test {
namespace {

using Texts = std::vector<std::string>;

const Sharding by_nccl{.transport = Transport::nccl};

Texts calls_of_step(Rig& rig) {
  take_nccl_log();
  rig.optimizer.step();
  const NcclLog log = take_nccl_log();
  CHECK(log.faults.empty());
  return log.calls;
}

TEST_CASE("A bucket takes one reduce-scatter in fp32 or fp64, and one all-gather", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 8});
  const Values weights(16 * world_size());
  Rig narrow(one_group(Adam{}, {{"w", weights, Type::bf16}}), by_nccl);
  CHECK(calls_of_step(narrow) == Texts{"reduce-scatter of 16 floats", "all-gather of 32 bytes"});
  Rig wide(one_group(Adam{}, {{"w", weights, Type::fp64}}), by_nccl);
  CHECK(calls_of_step(wide) == Texts{"reduce-scatter of 16 doubles", "all-gather of 128 bytes"});
}

#if FUSESTEP_HAS_KOKKOS_KERNELS
TEST_CASE("A matrix goes to its owner and back without padding or sends", "[nccl]") {
  const Unpoisoned unpoisoned;
  Random random(1);
  Rig rig(Problem{{random_matrices(random, "muon", Muon{}, {"fp32", Type::fp32}, {{8, 4}})}},
          by_nccl);
  CHECK(calls_of_step(rig) == Texts{"reduce of 32 floats", "broadcast of 128 bytes"});
}
#endif

TEST_CASE("The next bucket is packed before the stream waits for this one", "[nccl]") {
  const Unpoisoned unpoisoned;
  std::vector<std::size_t> calls_before_kernel;
  std::size_t calls = 0;
  const auto note = [&](std::string_view label, auto /*bytes*/, const auto& /*replay*/) {
    calls += take_nccl_log().calls.size();
    if (label.ends_with("sum_runs")) calls_before_kernel.push_back(calls);
    return true;
  };
  const Tuned tuned(observed({.chunk_size = 8, .bucket = world_size()}, note));
  Rig rig(one_group(Sgd{}, {{"w", Values(3 * 32 * world_size())}}), by_nccl);
  take_nccl_log();
  calls = 0;
  rig.optimizer.step();
  // Pack the first and second; unpack the first; pack the third; unpack the second and third.
  CHECK(calls_before_kernel == std::vector<std::size_t>{0, 1, 2, 2, 3, 3});
}

TEST_CASE("A bucket is not given to NCCL before all ranks have it", "[nccl]") {
  const Unpoisoned unpoisoned;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", Values(100'000)}}),
          Sharding{.transport = Transport::nccl, .overlap = true});
  rig.load({{"w", Values(100'000, 2)}});
  take_nccl_log();
  if (world_rank() != 1) rig.optimizer.gradients_ready({"w"});
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  CHECK(take_nccl_log().calls.empty());
  MPI_Barrier(MPI_COMM_WORLD);
  rig.optimizer.step();
  rig.optimizer.wait_for_weights();
  CHECK(rig.weights("w") == Values(100'000, -2));
  CHECK(take_nccl_log().faults.empty());
}

TEST_CASE("Ranks that share a GPU use the tree, unless NCCL is told of other hosts", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Problem problem = one_group(Sgd{}, {{"w", Values(100'000)}});
  const auto uses_mpi = [&] {
    const Model model(problem);
    Optimizer optimizer(Kokkos::DefaultExecutionSpace(), model.groups, {},
                        {.comm = MPI_COMM_WORLD});
    return !traffic_of([&] { optimizer.step(); }).sends.empty();
  };
  use_gpu(world_rank() / 2);
  CHECK(uses_mpi());
  CHECK(refused_on_all_ranks([&] { const Rig rig(problem, by_nccl); },
                             {"ranks 0 and 1 share a GPU"}));
  setenv("NCCL_HOSTID", std::to_string(world_rank()).c_str(), 1);
  CHECK(!uses_mpi());
  unsetenv("NCCL_HOSTID");
  use_gpu(world_rank());
}

TEST_CASE("An optimizer's end calls no NCCL, and the next takes its communicator", "[nccl]") {
  const Unpoisoned unpoisoned;
  const Problem problem = one_group(Sgd{.lr = 1}, {{"w", Values(100)}});
  std::optional<Rig> first(std::in_place, problem, by_nccl);
  // The ranks need not end it together. No other may use it while one still has it.
  if (world_rank() != 1) first.reset();
  for (int again = 0; again < 2; ++again) {
    take_nccl_log();
    Rig next(problem, by_nccl);
    next.step({{"w", Values(100, 2)}});
    CHECK(next.weights("w") == Values(100, -2));
    first.reset();
  }
  const NcclLog log = take_nccl_log();
  CHECK(log.faults.empty());
  CHECK((log.opened == 0 && log.aborted == 0));
}

TEST_CASE("When NCCL reports an error on one rank, all abort it and refuse to step", "[nccl]") {
  const Unpoisoned unpoisoned;
  take_nccl_log();
  {
    Rig rig(one_group(Adam{}, {{"w", Values(100'000, 1)}}),
            Sharding{.transport = Transport::nccl, .overlap = GENERATE(false, true)});
    if (world_rank() == 1) fail_nccl();
    CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, {"rank 1", "remote error"}));
    CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, {"refused", "remote error"}));
    CHECK(rig.weights("w") == Values(100'000, 1));
  }
  const NcclLog log = take_nccl_log();
  CHECK(log.faults.empty());
  CHECK(log.aborted == 1);
}

TEST_CASE("A rank that waits for its stream hears that another has given up", "[nccl]") {
  const auto ranks = detail::MpiChannel::over(MPI_COMM_WORLD, 1024);
  const auto link = detail::open_nccl_link(detail::Device(Kokkos::DefaultExecutionSpace()), *ranks);
  if (world_rank() == 1) {
    link->give_up("rank 1: out of memory");
  } else {
    const auto poll = [&] {
      for (const Kokkos::Timer timer; timer.seconds() < 60;) link->check();
    };
    CHECK(refused(poll, {"rank 1: out of memory"}));
    link->give_up("");
  }
  MPI_Barrier(MPI_COMM_WORLD);
  CHECK(take_nccl_log().faults.empty());
}

TEST_CASE("The stand-in notices calls that break NCCL's rules", "[nccl]") {
  if (world_size() % 2 != 0) SKIP("needs pairs of ranks");
  take_nccl_log();
  ncclUniqueId id{{'1'}};
  ncclComm_t comm = nullptr;
  REQUIRE(ncclCommInitRank(&comm, world_size(), id, world_rank()) == ncclSuccess);
  static std::array<char, 8> sent{}, received{};
  const int peer = world_rank() ^ 1;
  CHECK(ncclBroadcast(sent.data(), sent.data(), 1, ncclUint8, peer, comm, nullptr) != ncclSuccess);
  ncclGroupStart();
  ncclSend(sent.data(), 4, ncclUint8, peer, comm, nullptr);
  ncclRecv(received.data(), 8, ncclUint8, peer, comm, nullptr);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);

  set_nccl_patience(std::chrono::milliseconds(20));
  CHECK(ncclSend(sent.data(), 8, ncclUint8, peer, comm, nullptr) == ncclInvalidUsage);
  set_nccl_patience(std::chrono::minutes(2));
  CHECK(take_nccl_log().faults == Texts{"the ranks differ in a collective",
                                        "a send and its receive differ in count",
                                        "a group waits for ever"});
  MPI_Barrier(MPI_COMM_WORLD);
  ncclRecv(received.data(), 8, ncclUint8, peer, comm, nullptr);
  ncclCommAbort(comm);
  take_nccl_log();
}

}  // namespace
}  // namespace fusestep::test
