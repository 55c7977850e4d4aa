// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "planned_step.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fusestep/config.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

/// Each rank's node: one for all, one each, equal ones, unequal ones, and ranks dealt out in turn.
std::vector<int> generate_nodes() {
  const int kind = GENERATE(0, 1, 2, 3, 4);
  std::vector<int> nodes = bench::nodes_of(
      world_size(), std::vector<std::vector<int>>{{64}, {1}, {2}, {3, 1, 5}, {1}}.at(kind));
  for (int& node : nodes) node = kind == 4 ? node % 3 : node;
  return nodes;
}

detail::Tuning on_nodes(const std::vector<int>& nodes) {
  return {
      .chunk_size = 4, .bucket = 150, .node_of_rank = [nodes](int rank) { return nodes[rank]; }};
}

Problem bf16_problem(const std::vector<std::size_t>& sizes, const Options& options = {}) {
  Random random(1);
  return {{random_group(random, "w", Adam{}, {"", Type::bf16}, sizes)}, options};
}

Traffic traffic_of_step(Rig& rig) {
  return traffic_of([&] { rig.optimizer.step(); });
}

TEST_CASE("The tree follows the reference on any nodes", "[exchange][traffic]") {
  const std::vector<int> nodes = generate_nodes();
  const Tuned tuned(on_nodes(nodes));
  const bool has_replicas = GENERATE(false, true);
  const int row = world_size() % 2 == 0 ? world_size() / 2 : 1;
  Random random(2);
  Problem problem{
      {random_group(random, "narrow", Adam{.lr = 0.1, .eps = 1e-2}, {"", Type::bf16}, {290, 3, 41}),
       random_group(random, "wide", Sgd{.lr = 0.1}, {"", Type::fp64}, {70})},
      {.clip_norm = 1}};
#if FUSESTEP_HAS_KOKKOS_KERNELS
  problem.groups.push_back(
      random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[0], {{9, 4}, {3, 8}}));
#endif
  CAPTURE(nodes, has_replicas);
  Twin twin(problem, Sharding{.ranks_per_node = has_replicas ? row : 0});
  CHECK(step_on_all_ranks(twin, random_rank_gradients(random, problem, 1, 0.2), Reduction::mean));
}

TEST_CASE("A real step has the rounds, messages and bytes of its plan", "[exchange][traffic]") {
  const std::vector<int> nodes = generate_nodes();
  const Tuned tuned(on_nodes(nodes));
  const int row = GENERATE(0, 2);
  if (row > 0 && world_size() % row != 0) return;
  Rig rig(bf16_problem({700, 3, 41, 256}), Sharding{.ranks_per_node = row});
  const Traffic traffic = traffic_of_step(rig);

  const auto planned = bench::PlannedStep({700, 3, 41, 256}, nodes, row, on_nodes(nodes))
                           .jobs_of(world_rank())
                           .count();
  CAPTURE(nodes, row);
  CHECK(traffic.waits == planned.rounds);
  CHECK(std::ssize(traffic.sends) == planned.messages);
  CHECK(total_bytes(traffic.sends) == planned.bytes);
  CHECK(traffic.other_calls == 0);
}

TEST_CASE("A node sums its gradients before they cross the network", "[exchange][traffic]") {
  if (world_size() % 2 != 0 || world_size() < 4) SKIP("needs two nodes of two ranks or more");
  const int per_node = world_size() / 2;
  const std::vector<int> nodes = bench::nodes_of(world_size(), {per_node});
  const Tuned tuned(on_nodes(nodes));
  constexpr std::int64_t weights = 640;
  Rig rig(bf16_problem({weights}), Sharding{});

  std::int64_t leaving = 0;
  for (const Traffic::Buffer& sent : traffic_of_step(rig).sends) {
    if (nodes[sent.peer] != nodes[world_rank()]) leaving += sent.bytes;
  }
  // The node sends half of the sums in fp32 and half of the weights, and its ranks share that.
  CHECK(leaving == weights / 2 * (4 + 2) / per_node);
}

TEST_CASE("Groups that were added one by one take no more rounds than one", "[exchange]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 1000});
  Rig at_once(bf16_problem(std::vector<std::size_t>(12, 40)), Sharding{});
  Rig one_by_one(Problem{}, Sharding{});
  Random random(3);
  for (int group = 0; group < 12; ++group) {
    one_by_one.optimizer.add_group(one_by_one.add(
        random_group(random, std::to_string(group), group % 2 == 0 ? Rule(Adam{}) : Rule(Lion{}),
                     {"", Type::bf16}, {40})));
  }
  CHECK(traffic_of_step(one_by_one).waits == traffic_of_step(at_once).waits);
}

TEST_CASE("Start-up makes no more calls for more tensors", "[exchange]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 1000});
  const auto calls_for = [](std::size_t tensors) {
    const Problem problem = bf16_problem(std::vector<std::size_t>(tensors, 800 / tensors));
    const Traffic traffic = traffic_of([&] { const Rig rig(problem, Sharding{}); });
    return std::ssize(traffic.all_reduces) + traffic.other_calls + traffic.waits;
  };
  CHECK(calls_for(200) == calls_for(1));
}

TEST_CASE("A sharded step reads the device once", "[exchange]") {
  if (mpi_must_stage()) SKIP("staging copies each bucket");
  const std::int64_t calls = GENERATE(1, 2);
  Rig rig(bf16_problem(
              {50, 7},
              {.clip_norm = 1, .loss_scaling = LossScaling{}, .accumulation = {.calls = calls}}),
          Sharding{});
  rig.optimizer.close_window();  // a run's first call also checks its inputs
  rig.optimizer.set_steps(1);
  const Activity activity = watch([&] {
    for (std::int64_t call = 0; call < calls; ++call) rig.optimizer.step();
  });
  CHECK(std::ranges::count(activity.fences, "FuseStep::Device::download") == 1);
}

TEST_CASE("Windows that are reduced at each call follow the reference", "[exchange]") {
  const Tuned tuned({.chunk_size = 8, .bucket = 60});
  std::uint64_t seed = 10 * world_size();
  for (Sharding sharding : all_layouts()) {
    sharding.reduce_each_call = true;
    Random random(++seed);
    const Problem problem =
        random_problem(random, 60,
                       {.clip_norm = 1,
                        .loss_scaling = LossScaling{.initial = 4},
                        .accumulation = {.calls = 3, .mean = random.chance(0.5)}});
    Twin twin(problem, sharding);
    for (int call = 0; call < 5; ++call) {
      RankGradients gradients = random_rank_gradients(random, problem, 1, 0.3, open_window(twin));
      for (auto& [name, values] : gradients.back()) {
        if (!values.empty() && random.chance(0.02)) values.back() = not_a_number;
      }
      CAPTURE(describe(sharding), seed, call);
      REQUIRE(step_on_all_ranks(twin, gradients, Reduction::mean,
                                {.last_in_window = random.chance(0.15)}));
    }
    twin.optimizer.close_window();
    twin.reference.close_window();
    REQUIRE(twin.compare());
  }
}

TEST_CASE("A rank that reduces each call keeps only its shard of the window", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const auto state_bytes = [](std::int64_t calls, bool each_call) {
    Rig rig(bf16_problem({84'000}, {.accumulation = {.calls = calls}}),
            Sharding{.reduce_each_call = each_call});
    rig.optimizer.step();
    std::int64_t bytes = 0;
    for (const auto& [data, allocation] : library_allocations()) bytes += allocation.bytes;
    return bytes;
  };
  CHECK(state_bytes(4, true) == state_bytes(1, false));
  CHECK(state_bytes(4, false) == state_bytes(1, false) + 4 * 84'000);
  CHECK(refused_on_all_ranks(
      [] {
        const Rig rig(bf16_problem({1}, {.clip_norm = 1}),
                      Sharding{.clip_before_reduction = true, .reduce_each_call = true});
      },
      {"clip_before_reduction", "reduce_each_call"}));
}

}  // namespace
}  // namespace fusestep::test
