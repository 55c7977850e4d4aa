// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/graphs.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

constexpr std::int64_t block = 4;
constexpr std::int64_t bucket = 10;
constexpr std::int64_t weights_per_rank = 16;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// Two tensors that divide evenly among the ranks, and need no padding to 8 elements.
Problem even_problem(const Rule& rule, Type type, const Options& options = {}) {
  const Values half(weights_per_rank * world_size() / 2, 1);
  return one_group(rule, {{"a", half, type}, {"b", half, type}}, options);
}

struct Count {
  std::int64_t messages = 0;
  std::int64_t bytes = 0;
};

/// The formulas of docs/sharding-costs.md: what a rank sends, and receives, in a pairwise step.
Count pairwise_count(const Sharding& sharding, Type type) {
  const std::int64_t ranks = world_size();
  const std::int64_t shards = sharding.ranks_per_node > 0 ? sharding.ranks_per_node : ranks;
  const std::int64_t replicas = ranks / shards;
  const std::int64_t weights = weights_per_rank * ranks;
  Count count;
  const auto send = [&](std::int64_t peers, std::int64_t elements, Type element) {
    count.messages += peers * divide_up(elements, bucket);
    count.bytes += peers * elements * static_cast<std::int64_t>(bytes_of(element));
  };
  if (sharding.reduction != Reduction::already_reduced) {
    if (sharding.hierarchical) {
      send(shards - 1, weights / shards, type);
      send(replicas - 1, weights / ranks, state_type(type));
    } else {
      send(ranks - 1, weights / ranks, type);
    }
    send(replicas - 1, weights / ranks, state_type(type));
  }
  send(shards - 1, weights / shards, type);
  return count;
}

Traffic one_step(Rig& rig) {
  return traffic_of([&] { rig.optimizer.step(); });
}

/// How many of the buffers lie in allocations of the library whose label begins with `label`.
std::size_t count_inside(const std::vector<Traffic::Buffer>& buffers, const std::string& label) {
  return std::ranges::count_if(buffers, [&](const Traffic::Buffer& buffer) {
    return std::ranges::any_of(library_allocations(), [&](const auto& entry) {
      return entry.second.label.starts_with(label) && buffer.data >= entry.first &&
             buffer.data + buffer.bytes <= entry.first + entry.second.bytes;
    });
  });
}

TEST_CASE("Pairwise messages and bytes follow the formulas", "[exchange][traffic]") {
  const Tuned tuned({.block = block, .bucket = bucket});
  const auto [type, reduction] =
      GENERATE(table<Type, Reduction>({{Type::bf16, Reduction::mean},
                                       {Type::fp64, Reduction::sum},
                                       {Type::fp32, Reduction::already_reduced}}));
  for (const Sharding& sharding : all_layouts(reduction)) {
    if (sharding.transport != Transport::pairwise) continue;
    CAPTURE(describe(sharding), type, reduction);
    Rig rig(even_problem(Adam{}, type), sharding);
    const Traffic traffic = one_step(rig);
    const Count expected = pairwise_count(sharding, type);
    CHECK(std::ssize(traffic.sends) == expected.messages);
    CHECK(std::ssize(traffic.receives) == expected.messages);
    CHECK(total_bytes(traffic.sends) == expected.bytes);
    CHECK(total_bytes(traffic.receives) == expected.bytes);
    CHECK(traffic.collectives.empty());
  }
}

TEST_CASE("MPI's collectives carry each gradient and each shard once", "[exchange][traffic]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Tuned tuned({.block = block, .bucket = bucket});
  const Type type = GENERATE(Type::bf16, Type::fp32);
  Rig rig(even_problem(Adam{}, type), Sharding{.transport = Transport::collectives});
  const Traffic traffic = one_step(rig);
  // A call carries one slot for each rank, and the last call's slots are padded.
  const std::int64_t ranks = world_size();
  const std::int64_t slot = std::clamp<std::int64_t>(3 * bucket / ranks, 1, bucket);
  const std::int64_t rounds = divide_up(weights_per_rank, slot);
  CHECK(std::ssize(traffic.collectives) == 2 * rounds);
  CHECK(total_bytes(traffic.collectives) ==
        (ranks + 1) * rounds * slot * static_cast<std::int64_t>(bytes_of(type)));
  CHECK(traffic.sends.empty());
}

TEST_CASE("A step makes two small all-reduces, one more to measure and one for LAMB",
          "[exchange][traffic]") {
  const Tuned tuned({.block = block, .bucket = bucket});
  const auto [rule, options, expected] = GENERATE(table<Rule, Options, std::size_t>(
      {{Adam{}, {}, 2}, {Lion{}, {.clip_norm = 1}, 3}, {Lamb{}, {.clip_norm = 1}, 4}}));
  Rig rig(even_problem(rule, Type::fp32, options), Sharding{});
  const Traffic traffic = one_step(rig);
  CHECK(traffic.all_reduces.size() == expected);
  CHECK(total_bytes(traffic.all_reduces) < 512);
}

TEST_CASE("Nothing is sent inside a window, and its sum travels in fp32", "[exchange]") {
  const Tuned tuned({.block = block, .bucket = bucket});
  Rig rig(even_problem(Lamb{}, Type::bf16, {.clip_norm = 1, .accumulation = {.calls = 3}}),
          Sharding{.transport = GENERATE(Transport::automatic, Transport::pairwise)});
  for (int call = 0; call < 2; ++call) {
    const Traffic traffic = one_step(rig);
    CHECK(traffic.sends.size() + traffic.collectives.size() + traffic.all_reduces.size() == 0);
  }
  CHECK(total_bytes(one_step(rig).sends) == (world_size() - 1) * weights_per_rank * (4 + 2));
}

TEST_CASE("No message exceeds a bucket, and one bucket travels during work on another",
          "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Tuned tuned({.block = block, .bucket = 7});
  Rig pairwise(even_problem(Adam{}, Type::fp32), Sharding{.transport = Transport::pairwise});
  const Traffic traffic = one_step(pairwise);
  CHECK(std::ranges::max(traffic.sends, {}, &Traffic::Buffer::bytes).bytes == 7 * sizeof(float));
  // All but the last bucket of gradients and the last of weights.
  CHECK(traffic.overlapped_waits == std::ssize(traffic.sends) - 2);

  Rig collective(even_problem(Adam{}, Type::fp32), Sharding{.transport = Transport::collectives});
  const Traffic collectives = one_step(collective);
  CHECK(collectives.overlapped_waits == std::ssize(collectives.collectives) - 2);
}

TEST_CASE("MPI sees only staging buffers, unless it takes device memory", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const bool aware = GENERATE(false, true);
  if (aware && mpi_must_stage()) SKIP("MPI may not touch device memory in this build");
  const Tuned tuned({.block = block, .bucket = bucket});
  for (const Transport transport :
       {Transport::automatic, Transport::pairwise, Transport::collectives}) {
    if (aware && mpi_must_stage(transport)) continue;
    Rig rig(even_problem(Adam{}, Type::fp32),
            Sharding{.transport = transport, .gpu_aware_mpi = aware});
    const Traffic traffic = one_step(rig);
    for (const auto& buffers : {traffic.sends, traffic.receives, traffic.collectives}) {
      CHECK(count_inside(buffers, "FuseStep::Exchange::staging") == (aware ? 0 : buffers.size()));
    }
  }
}

TEST_CASE("Flat storage is sent, and its weights received, without packing", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  if (mpi_must_stage()) SKIP("MPI may not touch device memory in this build");
  const Tuned tuned({.block = block, .bucket = 40});
  const std::int64_t alignment = GENERATE(4, 128);
  FlatLayout layout;
  for (int index = 0; index < 30; ++index) layout.add<float>(std::to_string(index), {1 + index});
  const FlatStorage storage(Kokkos::DefaultExecutionSpace(), layout, alignment);
  Group group("group", Adam{});
  for (int index = 0; index < 30; ++index) {
    const std::string name = std::to_string(index);
    group.add(name, storage.weight<Kokkos::View<float*>>(name),
              storage.gradient<Kokkos::View<float*>>(name));
  }
  Optimizer optimizer(
      Kokkos::DefaultExecutionSpace(), {group}, {},
      on_world({.transport = Transport::pairwise, .gpu_aware_mpi = true, .storage = storage}));
  Traffic traffic;
  const Activity activity = watch([&] { traffic = traffic_of([&] { optimizer.step(); }); });
  CHECK(!traffic.sends.empty());
  CHECK(count_inside(traffic.sends, "FuseStep::") == 0);
  CHECK(std::ranges::none_of(activity.kernels, [](const std::string& label) {
    return label.find("pack") != std::string::npos;
  }));
}

TEST_CASE("A sharded step is refused before it enters a graph", "[exchange]") {
  Graphs graphs;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {1}}}), Sharding{});
  rig.load({{"w", {1}}});
  const Replay replay =
      graphs.capture([&] { CHECK(refused([&] { rig.optimizer.step(); }, {"graph", "sharded"})); });
  replay();
  rig.optimizer.step();
  CHECK(rig.weights("w") == Values{0});
}

TEST_CASE("A rank holds its share of the state and gradient, and bounded buffers", "[exchange]") {
  const std::int64_t calls = GENERATE(1, 2);
  const double weights =
      84.0 * detail::default_tuning().block;  // even shares on any rank count here
  const Problem problem =
      one_group(Lamb{}, {{"w", Values(static_cast<std::size_t>(weights)), Type::bf16}},
                {.clip_norm = 1, .accumulation = {.calls = calls}});
  const Model model(problem);
  // The default, the one with the most buffers, and one with replicas.
  const std::vector<Sharding> layouts = all_layouts();
  for (const Sharding& sharding : {layouts[0], layouts[3], layouts.back()}) {
    CAPTURE(describe(sharding), calls);
    double buffers = 0;
    const Activity activity = watch([&] {
      Rig rig(model, problem.options, sharding);
      for (std::int64_t call = 0; call < calls; ++call) rig.optimizer.step();
      for (const auto& [data, allocation] : library_allocations()) {
        if (allocation.label.starts_with("FuseStep::Exchange::")) buffers += allocation.bytes;
      }
    });
    // Two moments, the master and the reduced gradient; a window spans the whole tensor.
    const double shards = sharding.ranks_per_node > 0 ? sharding.ranks_per_node : world_size();
    const double state =
        (world_size() > 1 ? 16 : 12) * weights / shards + (calls > 1 ? 4 * weights : 0);
    CHECK(buffers <= 64 * 1024 * 1024);
    CHECK(activity.peak_bytes - buffers >= state);
    CHECK(activity.peak_bytes - buffers <= 1.01 * state + 512);
  }
}

}  // namespace
}  // namespace fusestep::test
