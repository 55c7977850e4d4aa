// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/graphs.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <fstream>
#include <sstream>

namespace fusestep::test {
namespace {

constexpr std::int64_t block = 4;
constexpr std::int64_t bucket = 10;
constexpr std::int64_t weights_per_rank = 16;

/// Two tensors that divide evenly among the ranks, and need no padding to 8 elements.
Problem even_problem(const Rule& rule, Type type, const Options& options = {}) {
  const Values half(weights_per_rank * world_size() / 2, 1);
  return one_group(rule, {{"a", half, type}, {"b", half, type}}, options);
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

TEST_CASE("A step makes two small all-reduces, one more to measure and one for LAMB",
          "[exchange][traffic]") {
  const Tuned tuned({.chunk_size = block, .bucket = bucket});
  const auto [rule, options, expected] = GENERATE(table<Rule, Options, std::size_t>(
      {{Adam{}, {}, 2}, {Lion{}, {.clip_norm = 1}, 3}, {Lamb{}, {.clip_norm = 1}, 4}}));
  Rig rig(even_problem(rule, Type::fp32, options), Sharding{});
  rig.step({{"a", rig.weights("a")}, {"b", rig.weights("b")}});  // the first also checks its inputs
  const Traffic traffic = one_step(rig);
  CHECK(traffic.all_reduces.size() == expected);
  CHECK(total_bytes(traffic.all_reduces) < 512);
}

TEST_CASE("Nothing is sent inside a window, and its sum travels in fp32", "[exchange]") {
  const Tuned tuned({.chunk_size = block, .bucket = bucket});
  Rig rig(even_problem(Lamb{}, Type::bf16, {.clip_norm = 1, .accumulation = {.calls = 3}}),
          Sharding{});
  for (int call = 0; call < 2; ++call) {
    const Traffic traffic = one_step(rig);
    CHECK(traffic.sends.size() + traffic.all_reduces.size() == 0);
  }
  CHECK(total_bytes(one_step(rig).sends) == (world_size() - 1) * weights_per_rank * (4 + 2));
}

TEST_CASE("No message exceeds its receiver's share of a bucket", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Tuned tuned({.chunk_size = block, .bucket = block * world_size()});
  Rig rig(even_problem(Adam{}, Type::fp32), Sharding{});
  const Traffic traffic = one_step(rig);
  CHECK(std::ranges::max(traffic.sends, {}, &Traffic::Buffer::bytes).bytes == block * 4);
}

TEST_CASE("MPI sees only staging buffers, unless it takes device memory", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const bool aware = GENERATE(false, true);
  if (aware && mpi_must_stage()) SKIP("MPI may not touch device memory in this build");
  const Tuned tuned({.chunk_size = block, .bucket = bucket});
  Rig rig(even_problem(Adam{}, Type::fp32), Sharding{.gpu_aware_mpi = aware});
  const Traffic traffic = one_step(rig);
  for (const auto& buffers : {traffic.sends, traffic.receives}) {
    CHECK(!buffers.empty());
    CHECK(count_inside(buffers, "FuseStep::Exchange::staging") == (aware ? 0 : buffers.size()));
  }
}

/// Whether Linux was asked for huge pages at this address.
bool wants_huge_pages(const void* address) {
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream mappings("/proc/self/smaps");
  bool is_inside = false;
  for (std::string line; std::getline(mappings, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    if (std::istringstream(line) >> std::hex >> begin >> dash >> end && dash == '-') {
      is_inside = begin <= wanted && wanted < end;
    }
    if (is_inside && line.starts_with("VmFlags:")) return line.find(" hg") != std::string::npos;
  }
  return false;
}

TEST_CASE("The caller's large arrays move onto huge pages, and keep their values", "[exchange]") {
  if (world_size() != 2 || detail::backend::has_device) SKIP("is for two ranks on the host");
  if (!std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled")) SKIP("needs huge pages");
  constexpr std::size_t size = 1 << 21;
  const Kokkos::View<float*> weight("weight", size);
  const Kokkos::View<float*> gradient("gradient", size);
  Kokkos::deep_copy(gradient, 3);
  const Optimizer optimizer(Kokkos::DefaultExecutionSpace(),
                            {Group("g", Sgd{}).add("w", weight, gradient)}, {}, on_world());
  CHECK(wants_huge_pages(weight.data() + size / 2));
  CHECK(wants_huge_pages(gradient.data() + size / 2));
  CHECK(std::count(gradient.data(), gradient.data() + size, 3.0F) == size);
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
      84.0 * detail::default_tuning().chunk_size;  // even shares on any rank count here
  const Problem problem =
      one_group(Lamb{}, {{"w", Values(static_cast<std::size_t>(weights)), Type::bf16}},
                {.clip_norm = 1, .accumulation = {.calls = calls}});
  const Model model(problem);
  // The default, the one with the most buffers, and one with replicas.
  const std::vector<Sharding> layouts = all_layouts();
  for (const Sharding& sharding : {layouts[0], layouts[2], layouts.back()}) {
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
