// SPDX-License-Identifier: Apache-2.0
// What a save or a load refuses, so that neither a good file nor a change of the program is lost.

#include "checkpoint/fixtures.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <cmath>

namespace fusestep::test {
namespace {

Problem scheduled(std::int64_t total_steps, const Options& options = {}) {
  Problem problem = one_group(Sgd{.lr = 1}, {{"w", {1}}}, options);
  problem.groups[0].options.schedule = {.decay = Decay::linear, .total_steps = total_steps};
  return problem;
}

}  // namespace

TEST_CASE("state that is not finite never takes the place of a good checkpoint") {
  const Precision precision = GENERATE(from_range(all_precisions()));
  const TunedFiles tuned({.direct = GENERATE(true, false)});
  CAPTURE(precision.name);
  const Scratch scratch;
  const Folder folder{scratch / "folder", 1};
  Problem problem =
      one_group(Adam{}, {{"w", Values(9000, 1), precision.type, precision.fp32_gradient}});
  problem.groups[0].options.master = precision.master;
  Rig rig(problem);
  const std::string good = save(rig.optimizer, folder).path;
  const std::string bytes = read_file(good);
  const Names before = names_in(folder.path);

  Values bad(9000);
  const bool is_in_moment = GENERATE(false, true);
  bad.back() = is_in_moment ? infinity : not_a_number;
  is_in_moment ? rig.write_state("w", State::second_moment, bad) : rig.step({{"w", bad}});
  const Names words{"\"w\"", is_in_moment ? "second_moment" : "allow_non_finite"};
  BackgroundSaver saver;
  CHECK(refused([&] { save(rig.optimizer, folder); }, words));
  CHECK(refused([&] { saver.save(rig.optimizer, folder); }, words));
  CHECK(refused([&] { save(rig.optimizer, good); }, words));
  CHECK(refused([&] { save(rig.optimizer, folder, {.allow_non_finite = true}); }, {"folder"}));
  if (!is_in_moment) CHECK(refused([&] { export_weights(rig.optimizer, good); }, {"NaN"}));
  CHECK(names_in(folder.path) == before);
  CHECK(read_file(good) == bytes);

  save(rig.optimizer, scratch / "bad.h5", {.allow_non_finite = true});
  Rig copy(problem);
  load(copy.optimizer, scratch / "bad.h5");
  CHECK(same_bits(copy.readout(), rig.readout()));
}

TEST_CASE("infinite weights, frozen cells and an overflowed window are sound state") {
  const Scratch scratch;
  const Type type = GENERATE(Type::fp32, Type::bf16);
  Problem problem = one_group(Adam{.weight_decay = 0.1, .decoupled_decay = false},
                              {{"w", {-infinity, not_a_number, 1}, type}},
                              {.skip_non_finite = true, .accumulation = {.calls = 2}});
  problem.groups[0].options.average = Average{};
  problem.groups[0].tensors[0].options.step_factor = Array(Type::fp32, {1, -0.0, 1}).view();
  Rig rig(problem);
  for (const double last : {1.0, 1.0, infinity}) rig.step({{"w", {0, not_a_number, last}}});
  save(rig.optimizer, scratch / "run.h5");
  Rig copy(problem);
  load(copy.optimizer, scratch / "run.h5");
  CHECK(same_bits(lasting_state(copy), lasting_state(rig)));

  rig.tensors.at("w").weight.write({0, 0, not_a_number});
  CHECK(refused([&] { save(rig.optimizer, scratch / "run.h5"); }, {"NaN"}));
}

TEST_CASE("a load refuses to drop a change of the program, unless it is told which wins") {
  const Scratch scratch;
  const std::string path = scratch / "run.h5";
  Rig first(scheduled(10));
  for (int step = 0; step < 10; ++step) first.step({{"w", {1}}});
  save(first.optimizer, path);

  Rig longer(scheduled(1000, {.clip_norm = 2}));
  CHECK(refused([&] { load(longer.optimizer, path); },
                {"total_steps is 1000 in the program and 10 in the file",
                 "clip_norm is 2 in the program and not set", "keep_settings"}));
  CHECK(longer.optimizer.report().steps == 0);
  CHECK(load(longer.optimizer, path, {.keep_settings = true}).replaced_settings.empty());
  CHECK(near({longer.optimizer.scheduled_learning_rate("group")}, {0.99}, 1e-12));
  CHECK(load(longer.optimizer, path, {.keep_settings = false}).replaced_settings.size() == 2);
  CHECK(longer.optimizer.scheduled_learning_rate("group") == 0);

  Rig by_a_call(scheduled(10));
  by_a_call.optimizer.set_learning_rate("group", 0.5);
  CHECK(refused([&] { load(by_a_call.optimizer, path); }, {"lr is 0.5 in the program and 1 in"}));
}

TEST_CASE("removing a call that came before the load changes the program") {
  const Scratch scratch;
  const Folder folder{scratch / "folder"};
  const bool tried_to_resume = GENERATE(false, true);
  Rig first(scheduled(10));
  first.optimizer.set_learning_rate("group", 2);  // without a load, it may be the run's schedule
  if (tried_to_resume) load(first.optimizer, folder);
  first.step({{"w", {1}}});
  save(first.optimizer, folder);

  Rig second(scheduled(10));
  if (tried_to_resume) {
    CHECK(refused([&] { load(second.optimizer, folder); }, {"lr is 1 in the program and 2 in"}));
  } else {
    CHECK(load(second.optimizer, folder).replaced_settings.size() == 1);
  }
}

TEST_CASE("a run that resumes from before its first step still hears that eps swamps it") {
  const Scratch scratch;
  Rig rig(one_group(Adam{}, {{"w", {1}, Type::fp64}}));
  save(rig.optimizer, scratch / "start.h5");
  load(rig.optimizer, scratch / "start.h5");
  const auto train = [&] {
    for (int step = 0; step < 12; ++step) rig.step({{"w", {1e-14}}});
  };
  CHECK(refused(train, {"eps"}));
}

TEST_CASE("an unchanged program resumes with the settings that its run had come to") {
  const Scratch scratch;
  const Folder folder{scratch / "folder"};
  const bool sets_rate_first = GENERATE(false, true);
  for (int job = 0; job < 3; ++job) {
    Rig rig(one_group(Sgd{.lr = 1}, {{"w", {1}}}));
    if (sets_rate_first) rig.optimizer.set_learning_rate("group", 2);
    const LoadResult result = load(rig.optimizer, folder);
    CHECK(result.replaced_settings.size() == (job == 0 ? 0 : 1));
    const double rate = rig.optimizer.scheduled_learning_rate("group");
    CHECK(rate == std::ldexp(sets_rate_first ? 2 : 1, -job));
    rig.optimizer.set_learning_rate("group", rate / 2);
    rig.step({{"w", {1}}});
    save(rig.optimizer, folder);
  }
}

TEST_CASE("an average goes on following its weight after a restart, unless it was written") {
  const Scratch scratch;
  Problem problem = one_group(Sgd{}, {{"follows", {1}}, {"written", {1}}});
  problem.groups[0].options.average = Average{};
  Rig source(problem);
  source.write_state("written", State::average, {3});
  save(source.optimizer, scratch / "run.h5");
  Rig rig(problem);
  load(rig.optimizer, scratch / "run.h5");
  for (auto& [name, tensor] : rig.tensors) tensor.weight.write({5});
  CHECK(rig.state("follows", State::average) == Values{5});
  CHECK(rig.state("written", State::average) == Values{3});
}

TEST_CASE_METHOD(Saved, "a load that would load nothing is an error") {
  Rig stranger(one_group(Adam{}, {{"other", {1}}}));
  const LoadOptions lenient{.keep_settings = true, .allow_missing = true, .allow_extra = true};
  CHECK(
      refused([&] { load(stranger.optimizer, path, lenient); }, {"no tensor", "other", "adam.0"}));
  CHECK(refused(
      [&] { load(target.optimizer, Folder{scratch / "absent"}, {.restore = Restore::weights}); },
      {"no checkpoint", "absent"}));
}

TEST_CASE("an export keeps every bit of fp64 weights") {
  const Scratch scratch;
  Rig source(one_group(Adam{}, {{"w", {0.1, 1e300}, Type::fp64}}));
  export_weights(source.optimizer, scratch / "weights.h5");
  Rig rig(one_group(Adam{}, {{"w", {0, 0}, Type::fp64}}));
  load(rig.optimizer, scratch / "weights.h5", {.restore = Restore::weights});
  CHECK(rig.weights("w") == Values{0.1, 1e300});
}

}  // namespace fusestep::test
