// SPDX-License-Identifier: Apache-2.0
// What format 1 lacks: averages, a program's own rule, a stable phase and clip_eps.

#include "checkpoint/fixtures.hpp"
#include "support/custom_rules.hpp"
#include "support/tools.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

std::string inspected(const std::string& path) {
  return run(FUSESTEP_LOCATED(FUSESTEP_INSPECT) + " --json " + path).output;
}

Problem averaged_descent(std::optional<Average> average) {
  Problem problem = one_group(Sgd{.lr = 1}, {{"w", {8}, Type::bf16}});
  problem.groups[0].options.average = average;
  return problem;
}

}  // namespace

TEST_CASE("each setting of version 2 resumes to the bit") {
  Problem problem = small_problem(busy_options());
  const int novelty = GENERATE(0, 1, 2, 3, 4);
  if (novelty == 1) problem.options.clip_eps = 0.25;
  if (novelty == 2) problem.groups[0].options.schedule.stable_steps = 2;
  if (novelty == 3) problem.groups[1].options.average = Average{.decay = 0.3, .warmup = true};
  if (novelty == 4) problem.groups[2].rule = ademamix({.lr = 0.1}, 0.9, 5);
  const Scratch scratch;
  Rig live(problem);
  train(live, problem, 0, 7);
  save(live.optimizer, scratch / "run.h5");

  // A setting that the file leaves out is reset to its default by the load.
  Problem other = disguised(problem);
  other.options.clip_eps = 7;
  other.groups[0].options.schedule.stable_steps = 5;
  if (novelty == 4) other.groups[2].rule = ademamix({}, 0.5, 1);
  Rig resumed(other);
  load(resumed.optimizer, scratch / "run.h5", files_settings);
  for (Rig* rig : {&live, &resumed}) train(*rig, problem, 7, 19);
  CHECK(same_bits(lasting_state(resumed), lasting_state(live)));
}

TEST_CASE("a save holds the caller's edit of a weight whose master follows it") {
  const Scratch scratch;
  Problem problem = one_group(Lion{.lr = 0x1p-12}, {{"w", {4, 4}, Type::bf16}});
  problem.groups[0].options.master = GENERATE(Master::float32, Master::remainder);
  Rig edited(problem);
  problem.groups[0].options.master_follows_weight = false;
  Rig plain(problem);
  edited.step({{"w", {1, 1}}});
  edited.tensors.at("w").weight.write({0, 4});
  save(edited.optimizer, scratch / "run.h5");
  load(plain.optimizer, scratch / "run.h5", files_settings);
  CHECK(plain.state("w", State::master) == Values{0, 4 - 0x1p-12});
  CHECK(!plain.optimizer.group_options("group").master_follows_weight);
}

TEST_CASE("a program's rule is shown without being known, and loads into no other") {
  const Scratch scratch;
  const std::string path = scratch / "run.h5";
  Rig own(one_group(ademamix({}, 0.5, 5), {{"w", {1, 1}}}));
  own.step({{"w", {6, 8}}});
  save(own.optimizer, path);
  CHECK(mentions(inspected(path),
                 {R"("rule": "ademamix")", R"("beta3": 0.5)", "slow_moment", R"("norm": 5)"}));
  CHECK(mentions(run(FUSESTEP_LOCATED(FUSESTEP_INSPECT) + ' ' + path).output,
                 {"ademamix", "slow_moment"}));

  Rig other(one_group(GENERATE(Rule(Adam{}), delayed_descent(1)), {{"w", {3, 3}}}));
  const std::string name(other.optimizer.rule("group").name());
  CHECK(refused([&] { load(other.optimizer, path); }, {"\"ademamix\" in the file", name}));
  CHECK(other.weights("w") == Values{3, 3});
  load(other.optimizer, path, {.restore = Restore::weights});
  CHECK(other.weights("w") == own.weights("w"));
}

TEST_CASE("an average that a file lacks starts from its weights, and none is dropped unasked") {
  const Scratch scratch;
  const std::string path = scratch / "run.h5";
  Rig plain(averaged_descent(std::nullopt));
  plain.step({{"w", {4}}});
  save(plain.optimizer, path);
  Rig averaged(averaged_descent(Average{.decay = 0.75}));
  load(averaged.optimizer, path);
  averaged.step({{"w", {4}}});
  CHECK(averaged.state("w", State::average) == Values{3});

  save(averaged.optimizer, path);
  CHECK(refused([&] { load(plain.optimizer, path, files_settings); },
                {"\"w\"", "average", "allow_extra"}));
  load(plain.optimizer, path, {.allow_extra = true});
  CHECK(plain.weights("w") == Values{0});

  averaged.optimizer.swap_averages();
  CHECK(refused([&] { save(averaged.optimizer, path); }, {"swapped in"}));
  CHECK(refused([&] { load(averaged.optimizer, path); }, {"swapped in"}));
  export_weights(averaged.optimizer, path);
  load(plain.optimizer, path, {.restore = Restore::weights});
  CHECK(plain.weights("w") == Values{3});
}

TEST_CASE("the kept file of version 2 loads") {
  Problem problem = averaged_descent(Average{});
  problem.groups.push_back({"own", ademamix({}, 0.9, 1), {{"x", {0, 0}}}});
  Rig rig(problem);
  // It holds one step of SGD at rate 1 from 8 to 4, and one of AdEMAMix with a beta3 of 0.5.
  load(rig.optimizer, FUSESTEP_LOCATED(FUSESTEP_KEPT_FILES) + "/version_2.h5");
  CHECK(rig.weights("w") == Values{4});
  CHECK(rig.state("w", State::average) == Values{7});
  CHECK(rig.rule_state("x", "slow_moment") == Values{3, 4});
  const GroupOptions options = rig.optimizer.group_options("group");
  CHECK(options.schedule.stable_steps == 3);
  CHECK(options.average.value_or(Average{}).decay == 0.75);
}

TEST_CASE("each stage of a save and a load is a region for Kokkos Tools") {
  Saved saved;
  CHECK(watch([&] { save(saved.source.optimizer, saved.path); }).regions ==
        Names{"FuseStep::save", "FuseStep::save::plan", "FuseStep::save::write"});
  CHECK(watch([&] { load(saved.target.optimizer, saved.path, files_settings); }).regions ==
        Names{"FuseStep::load", "FuseStep::load::plan", "FuseStep::load::verify",
              "FuseStep::load::read"});
}

}  // namespace fusestep::test
