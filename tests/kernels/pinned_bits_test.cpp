// SPDX-License-Identifier: Apache-2.0
// Every rule in every format against digests of its bits, in pinned_bits.txt. Other tests show that
// the results are right; this one shows that a change has moved none of them.

#include "exchange/data_parallel.hpp"
#include "support/tuned.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>

#include <bit>
#include <cstdint>
#include <fstream>
#include <map>
#include <optional>

namespace fusestep::test {
namespace {

/// The betas have exact powers, and Muon calls no BLAS, so the bits are the same on any machine.
std::map<std::string, Rule> pinned_rules() {
  const Adam adam{.lr = 0.05, .beta1 = 0.875, .beta2 = 0.75, .weight_decay = 0.1};
  Adam l2 = adam;
  l2.decoupled_decay = false;
  l2.eps = 0;
  Adam amsgrad = adam;
  amsgrad.amsgrad = true;
  const Lamb lamb{.lr = 0.05, .beta1 = 0.875, .beta2 = 0.75, .weight_decay = 0.1};
  Lamb of_visible = lamb;
  of_visible.norm_of_master = false;
  std::map<std::string, Rule> rules{
      {"adamw", adam},
      {"adam_l2", l2},
      {"amsgrad", amsgrad},
      {"lion", Lion{.lr = 0.03, .weight_decay = 0.3}},
      {"lamb", lamb},
      {"lamb_visible", of_visible},
      {"schedule_free", ScheduleFree{.lr = 0.05, .beta2 = 0.75, .weight_decay = 0.1}},
      {"sgd", Sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true}}};
  if (FUSESTEP_HAS_KOKKOS_KERNELS) {
    rules.emplace("muon", Muon{.lr = 0.02, .weight_decay = 0.1, .ns_steps = 0});
  }
  return rules;
}

Problem pinned_problem(const Rule& rule) {
  Random random(1);
  Problem problem;
  for (const Moments moments : {Moments::full, Moments::bfloat16, Moments::int8}) {
    for (const Precision& precision : all_precisions()) {
      const std::size_t k = problem.groups.size();
      if (moments != Moments::full && precision.fp32_gradient) continue;
      GroupSpec& group = problem.groups.emplace_back(
          random_matrices(random, precision.name + std::to_string(k), rule, precision,
                          {{9, moments == Moments::int8 ? 460 : 70}, {3, 7}}));
      group.tensors[1].options.use_weight_decay = false;
      group.options.moments = moments;
      group.options.schedule = {.decay = Decay::linear, .warmup_steps = 2, .total_steps = 9};
      if (k % 3 == 2) group.options.upper_bound = 0.5;
      if (k % 4 == 3) group.keep_average({.decay = 0.5});
      if (k % 5 == 4) group.tensors[0].spacing = Spacing::ghost_cells;
    }
  }
  return problem;
}

std::uint64_t digest_of(const Readout& readout) {
  std::uint64_t digest = 0;
  for (const auto& [name, values] : readout) {
    for (const double value : values)
      digest = std::rotl(digest ^ std::bit_cast<std::uint64_t>(value), 27) * 0x9E3779B97F4A7C15U;
  }
  return digest;
}

TEST_CASE("Every rule gives its pinned bits in every format", "[pinned]") {
  if (detail::backend::has_device) SKIP("a device sums in another order");
  std::map<std::string, std::uint64_t> pinned;
  std::ifstream file(FUSESTEP_PINNED_BITS);
  for (std::string run; file >> run;) file >> pinned[run];

  for (const auto& [name, rule] : pinned_rules()) {
    Problem problem = pinned_problem(rule);
    Random random(2 + world_rank());
    const Gradients gradients[]{random_gradients(random, problem, 1, 0.1),
                                random_gradients(random, problem)};
    const auto check = [&](const std::string& run, const Options& options, int gpu_walk_team,
                           const std::optional<Sharding>& sharding) {
      const Tuned tuned({.chunk_size = 512, .gpu_walk_team = gpu_walk_team});
      problem.options = options;
      Rig rig = sharding ? Rig(problem, *sharding) : Rig(problem);
      for (int call = 0; call < 2 * options.accumulation.calls; ++call)
        rig.step(gradients[call % 2], {.tensor_norms = call == 3});
      const std::uint64_t digest = digest_of(rig.readout_with_report());
      INFO("the line of this run is now: " << run << ' ' << digest);
      CHECK(digest == pinned[run]);
    };
    const Options busy{.clip_norm = 0.5,
                       .loss_scaling = LossScaling{.initial = 4},
                       .accumulation = {.calls = 2, .mean = true},
                       .seed = 7};
    check(name + ".sharded", busy, 0, Sharding{.comm = MPI_COMM_WORLD});
    if (world_rank() == 1) {
      check(name + ".every_stage", busy, 0, std::nullopt);
      continue;
    }
    check(name + ".plain", {}, 0, std::nullopt);
    if (has_gpu_walk) check(name + ".gpu_walk", {.clip_norm = 1}, 1, std::nullopt);
  }
}

}  // namespace
}  // namespace fusestep::test
