// SPDX-License-Identifier: Apache-2.0
// Prints a digest of each of a set of runs. A change that is not meant to move any result must
// leave the lines as they were; docs/contributing.md has the command.

#include "checkpoint/fixtures.hpp"
#include "exchange/data_parallel.hpp"
#include "support/tuned.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>

#include <functional>
#include <iostream>
#include <optional>

namespace fusestep::test {
namespace {

/// Each rule in each precision, with full and with 8-bit moments.
std::vector<GroupSpec> recorded_groups() {
  Random random(1);
  std::vector<Rule> rules = all_rules();
  rules.emplace_back(Lamb{.lr = 0.05, .norm_of_master = false});
  rules.emplace_back(Sgd{.lr = 0.05, .momentum = 0.9, .nesterov = true});
  if (FUSESTEP_HAS_KOKKOS_KERNELS) rules.emplace_back(Muon{.lr = 0.02, .weight_decay = 0.1});
  std::vector<GroupSpec> groups;
  for (std::size_t index = 0; index < rules.size(); ++index) {
    for (const Precision& precision : all_precisions()) {
      for (const Moments moments : {Moments::full, Moments::int8}) {
        const std::string name = std::string(rules[index].name()) + std::to_string(index) + '.' +
                                 precision.name + (moments == Moments::int8 ? ".int8" : "");
        GroupSpec& group = groups.emplace_back(
            random_matrices(random, name, rules[index], precision, {{9, 460}, {3, 7}, {2, 30}}));
        group.tensors[1].options.use_weight_decay = false;
        group.options.moments = moments;
        group.options.schedule = {.decay = Decay::cosine, .warmup_steps = 2, .total_steps = 9};
        if (groups.size() % 3 == 0) group.options.upper_bound = 0.5;
      }
    }
  }
  return groups;
}

/// The state and the report after seven calls, and the bytes of the checkpoint.
std::size_t digest_of_run(const Problem& problem, const std::optional<Sharding>& sharding,
                          const std::string& path) {
  Rig rig = sharding ? Rig(problem, *sharding) : Rig(problem);
  train(rig, problem, 0, 7, sharding ? world_rank() : 0);
  save(rig.optimizer, path);
  std::string bytes = read_file(path);
  for (const auto& [name, values] : rig.snapshot_with_report()) {
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  }
  return std::hash<std::string>{}(bytes);
}

}  // namespace

TEST_CASE("record the bits of a set of runs", "[.record_bits]") {
  const Scratch scratch;
  std::string path = scratch / "run.h5";
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  for (const GroupSpec& group : recorded_groups()) {
    const auto record = [&](const char* way, const Options& options, int gpu_walk_team,
                            const std::optional<Sharding>& sharding) {
      if (!sharding && world_rank() != 0) return;
      const Tuned tuned({.block = 512, .gpu_walk_team = gpu_walk_team});
      const std::size_t digest = digest_of_run({{group}, options}, sharding, path);
      if (world_rank() == 0) std::cout << group.name << ' ' << way << ' ' << digest << '\n';
    };
    record("plain", {}, 0, std::nullopt);
    record("every_stage", busy_options(), 0, std::nullopt);
    record("gpu_walk", {.clip_norm = 1}, 1, std::nullopt);
    record("sharded", busy_options(), 0, Sharding{});
  }
  MPI_Barrier(MPI_COMM_WORLD);  // before the folder goes
}

}  // namespace fusestep::test
