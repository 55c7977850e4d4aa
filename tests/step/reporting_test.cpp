// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"
#include "support/graphs.hpp"
#include "support/reference.hpp"
#include "support/tools.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

TEST_CASE("Each tensor's norms are reported under any rule, and change no result", "[step]") {
  const Tuned tuned(
      {.chunk_size = 64, .gpu_walk_team = GENERATE(from_range(walks())), .fan_in = 4});
  Random random(51);
  Problem problem = every_precision(random, {700, 0, 5},
                                    {.clip_norm = 1, .loss_scaling = LossScaling{.initial = 4}});
  problem.groups.push_back(
      random_group(random, "own", ademamix({}, 0.9, 5), all_precisions()[0], {300}));
  problem.groups.push_back(every_coded_kind(random).groups[3]);
  if (FUSESTEP_HAS_KOKKOS_KERNELS != 0) {
    problem.groups.push_back(
        random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[0], {{8, 100}}));
  }
  problem.groups[0].options.lower_bound = -0.5;
  Rig rig(problem);
  Rig unasked(problem);
  for (int step = 0; step < 2; ++step) {
    const Gradients gradients = random_gradients(random, problem, 1, 0.2);
    const Readout before = rig.readout();
    rig.step(gradients, {.tensor_norms = true});
    unasked.step(gradients);
    const Readout after = rig.readout();
    CHECK(same_bits(after, unasked.readout()));
    CHECK(unasked.optimizer.report().tensor_norms.empty());

    const Report report = rig.optimizer.report();
    REQUIRE(report.tensor_norms.size() == rig.tensors.size());
    for (const TensorNorms& norms : report.tensor_norms) {
      CAPTURE(norms.tensor);
      const Values& weights = before.at(norms.tensor + " master");
      Values change = after.at(norms.tensor + " master");
      for (std::size_t i = 0; i < change.size(); ++i) change[i] -= weights[i];
      const double gradient =
          gradients.contains(norms.tensor) ? norm_of(gradients.at(norms.tensor)) / 4 : 0;
      CHECK(near(Values{norms.gradient, norms.weight, norms.update},
                 {gradient, norm_of(weights), norm_of(change)}, 1e-7));
    }
  }
}

TEST_CASE("An infinite weight counts as 0 in its tensor's norms", "[step]") {
  Rig rig(one_group(Sgd{.lr = 0.5}, {{"w", {6, -infinity, 8}}}));
  rig.step({{"w", {3, 0, 4}}}, {.tensor_norms = true});
  CHECK(rig.readout_with_report()["w norms"] == Values{5, 10, 2.5, 0});
}

TEST_CASE("Norms belong to the call that closes a window, skipped or not", "[step]") {
  Rig rig(one_group(Sgd{.lr = 0.5}, {{"w", {6, 8}}},
                    {.skip_non_finite = true, .accumulation = {.calls = 2, .mean = true}}));
  const auto reported = [&] { return rig.readout_with_report()["w norms"]; };
  rig.step({{"w", {6, 0}}}, {.tensor_norms = true});
  CHECK(reported().empty());
  rig.step({{"w", {0, 8}}}, {.tensor_norms = true});
  CHECK(reported() == Values{5, 10, 2.5, 0});

  rig.load({{"w", {3, 4}}});
  rig.optimizer.measure({.last_in_window = true, .tensor_norms = true});
  CHECK(reported().empty());
  rig.optimizer.apply({.veto = true});
  CHECK(reported() == Values{5, 7.5, 0, 0});
  rig.step({{"w", {infinity, 4}}}, {.last_in_window = true, .tensor_norms = true});
  CHECK(reported() == Values{infinity, 7.5, 0, 0});

  rig.optimizer.add_group(Group("late", Adam{}));
  CHECK(reported().empty());
  rig.step({{"w", {3, 4}}}, {.last_in_window = true, .tensor_norms = true});
  CHECK(reported() == Values{5, 7.5, 2.5, 0});
  rig.step({{"w", {3, 4}}}, {.last_in_window = true});
  CHECK(reported().empty());
}

TEST_CASE("A graph holds a step with norms, once they have their memory", "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Sgd{.lr = 0.5}, {{"w", {6, 8}}}));
  rig.step({{"w", {0, 0}}});
  std::string error;
  graphs.capture([&] { error = error_of([&] { rig.optimizer.step({.tensor_norms = true}); }); });
  CHECK(mentions(error, {"graph"}));
  rig.optimizer.step({.tensor_norms = true});
  const Replay replay = graphs.capture([&] { rig.optimizer.step({.tensor_norms = true}); });
  rig.load({{"w", {3, 4}}});
  replay();
  CHECK(rig.readout_with_report().at("w norms") == Values{5, 10, 2.5, 0});
}

TEST_CASE("Each stage of a step is a region for Kokkos Tools", "[step]") {
  Rig rig(one_group(Adam{}, {{"w", {1}}}, {.clip_norm = 1, .accumulation = {.calls = 2}}));
  CHECK(watch([&] { rig.optimizer.step(); }).regions ==
        std::vector<std::string>{"FuseStep::step", "FuseStep::step::accumulate",
                                 "FuseStep::step::measure", "FuseStep::step::decide",
                                 "FuseStep::step::update"});
}

}  // namespace
}  // namespace fusestep::test
