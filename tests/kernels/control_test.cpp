// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cfloat>
#include <cmath>

namespace fusestep::test {
namespace {

Problem one_tensor(const Options& options, Type type = Type::fp32) {
  return one_group(Adam{.lr = 0.1}, {{"w", {1, 1}, type}}, options);
}

/// The loss scale after each step: '.' is a clean one, 'x' an overflow.
Values scales_after(const LossScaling& scaling, std::string_view steps) {
  Rig rig(one_tensor({.loss_scaling = scaling}));
  Values scales;
  for (const char step : steps) {
    rig.step({{"w", {1, step == 'x' ? not_a_number : 1}}});
    scales.push_back(rig.optimizer.report().loss_scale);
  }
  return scales;
}

TEST_CASE("Gradients are unscaled before they are clipped", "[kernels]") {
  const Type type = GENERATE(Type::fp32, Type::fp64, Type::fp16, Type::bf16);
  Rig rig(one_tensor({.clip_norm = 1, .loss_scaling = LossScaling{.initial = 1024}}, type));
  rig.step({{"w", {3072, 4096}}});
  CHECK(near({rig.optimizer.report().gradient_norm}, {5}));
  CHECK(near(rig.first_moment("w"), {0.06, 0.08}));
}

TEST_CASE("One clip spans all groups, rules and precisions", "[kernels]") {
  const Tuned tuned({.chunk_size = 32});
  Random random(12);
  const Problem problem =
      every_kind(random, {70}, {.clip_norm = 5, .loss_scaling = LossScaling{.initial = 96}});
  Twin twin(problem);
  for (const double size : {100.0, 1.0, 1000.0}) {  // the second is not clipped
    REQUIRE(twin.step_both(random_gradients(random, problem, size, 0.1)));
  }
}

TEST_CASE("The clipping threshold can change, and infinity clips nothing", "[kernels]") {
  const auto [threshold, factor] =
      GENERATE(table<double, double>({{2.5, 0.5}, {1e-6, 2e-7}, {6, 1}, {infinity, 1}}));
  Rig rig(one_tensor({.clip_norm = 1}));
  rig.optimizer.set_clip_norm(threshold);
  rig.step({{"w", {3, 4}}});
  CHECK(near(rig.first_moment("w"), {0.3 * factor, 0.4 * factor}));
}

TEST_CASE("Clipping adds clip_eps to the norm", "[kernels]") {
  Rig rig(one_tensor({.clip_norm = 3e-6, .clip_eps = 1e-6}));
  rig.step({{"w", {3e-6, 4e-6}}});
  CHECK(near(rig.first_moment("w"), {1.5e-7, 2e-7}));
}

TEST_CASE("The norm is right for the largest and smallest finite gradients", "[kernels]") {
  const auto [type, value] = GENERATE(table<Type, double>({{Type::fp32, FLT_MAX},
                                                           {Type::fp32, 1e20F},
                                                           {Type::fp32, 1e-30F},
                                                           {Type::fp32, FLT_TRUE_MIN},
                                                           {Type::bf16, 0x1.FEp127},
                                                           {Type::bf16, 0x1p-133},
                                                           {Type::fp16, 65504},
                                                           {Type::fp16, 0x1p-24}}));
  for (const detail::InstructionSet set : instruction_sets()) {
    for (const int team : walks()) {
      CAPTURE(type, value, set, team);
      const Tuned tuned({.chunk_size = 128, .instruction_set = set, .gpu_walk_team = team});
      Rig rig(one_group(Adam{}, {{"w", Values(400, 1), type}}, {.clip_norm = 1}));
      rig.step({{"w", Values(400, -value)}});
      CHECK(rig.optimizer.report().applied);
      CHECK(near({rig.optimizer.report().gradient_norm}, {20 * value}));
      if (value > 1) CHECK(near(rig.first_moment("w"), Values(400, -0.005), 1e-4));
    }
  }
}

TEST_CASE("A non-finite gradient skips the step, and the next one is ordinary", "[kernels]") {
  const Options options =
      GENERATE(Options{.clip_norm = 1}, Options{.skip_non_finite = true},
               Options{.loss_scaling = LossScaling{.initial = 1, .dynamic = false}});
  Twin twin(one_tensor(options, Type::bf16));
  const Readout before = twin.readout();
  CHECK(twin.step_both({{"w", {1, infinity}}}));
  CHECK(twin.optimizer.report().outcome == Outcome::skipped);
  CHECK(same_bits(twin.readout(), before));
  CHECK(twin.step_both({{"w", {0, 0}}}));
  CHECK(twin.optimizer.report().applied);
  CHECK(twin.weights("w") == Values{1, 1});
}

TEST_CASE("A skip moves no bit of any rule or precision, and names the first culprit",
          "[kernels]") {
  const Tuned tuned({.chunk_size = 32});
  Random random(13);
  const Problem problem = every_kind(random, {70}, {.skip_non_finite = true});
  Rig rig(problem);
  const Gradients clean = random_gradients(random, problem);
  rig.step(clean);
  const Readout before = rig.readout();

  // Each culprit is planted ahead of the former ones.
  Gradients gradients = clean;
  std::int64_t skips = 0;
  for (std::size_t group = problem.groups.size(); group > 5; group -= 5) {
    const std::string& culprit = problem.groups[group - 1].tensors[0].name;
    gradients[culprit][random.below(70)] = Values{infinity, -infinity, not_a_number}[group % 3];
    rig.step(gradients);
    const Report report = rig.optimizer.report();
    CHECK(report.non_finite_tensor.value_or("none") == culprit);
    CHECK(report.skips == ++skips);
    CHECK(!std::isfinite(report.gradient_norm));
  }
  CHECK(same_bits(rig.readout(), before));
  rig.step(clean);
  CHECK(!rig.optimizer.report().non_finite_tensor);
}

TEST_CASE("Unless asked, a step does not measure", "[kernels]") {
  Rig rig(one_tensor({}));
  rig.step({{"w", {1, not_a_number}}});
  CHECK(rig.optimizer.report().applied);
  CHECK(rig.optimizer.report().gradient_norm == 0);
  CHECK(near(rig.weights("w"), {0.9, not_a_number}));
}

TEST_CASE("The loss scale moves as worked out by hand", "[kernels]") {
  CHECK(scales_after({.initial = 8, .dynamic = false, .interval = 1}, ".x.") == Values{8, 8, 8});
  CHECK(scales_after({.initial = 8, .growth = 4, .backoff = 0.25, .interval = 2}, "...x..") ==
        Values{8, 32, 32, 8, 8, 32});
  // Overflows need not be consecutive, and only a growth restores the allowance.
  CHECK(scales_after({.initial = 8, .interval = 2, .hysteresis = 2}, "x.xx..xx") ==
        Values{8, 8, 4, 2, 2, 4, 4, 2});
  CHECK(scales_after({.initial = 8, .floor = 3}, "xxx") == Values{4, 3, 3});
}

TEST_CASE("The loss scale stays finite, and stops at its floor and says so", "[kernels]") {
  Rig rig(one_tensor({.loss_scaling = LossScaling{.interval = 1}}));
  for (int step = 0; step < 200; ++step) rig.step({{"w", {1, 1}}});
  Report report = rig.optimizer.report();
  CHECK(report.loss_scale == 0x1p127);
  CHECK(report.steps == 200);
  CHECK(!report.loss_scale_at_floor);

  for (int step = 0; step < 200; ++step) rig.step({{"w", {1, not_a_number}}});
  report = rig.optimizer.report();
  CHECK(report.loss_scale == 0x1p-24);
  CHECK(report.skips == 200);
  CHECK(report.loss_scale_at_floor);
}

TEST_CASE("A step is unscaled by the scale its loss had, not by the grown one", "[kernels]") {
  Rig rig(one_tensor({.loss_scaling = LossScaling{.initial = 4, .interval = 1}}));
  rig.step({{"w", {4, 8}}});
  CHECK(near(rig.first_moment("w"), {0.1, 0.2}));
  CHECK(rig.optimizer.report().loss_scale == 8);
}

TEST_CASE("The loss scale can be set, and copied to the device", "[kernels]") {
  Rig rig(one_tensor({.loss_scaling = LossScaling{}}));
  const Array scale(GENERATE(Type::fp32, Type::fp64), {0});
  rig.optimizer.copy_loss_scale(scale.view());
  CHECK(scale.read() == Values{65536});
  rig.optimizer.set_loss_scale(10);
  rig.optimizer.copy_loss_scale(scale.view());
  CHECK(scale.read() == Values{10});
  rig.step({{"w", {30, 40}}});
  CHECK(near(rig.first_moment("w"), {0.3, 0.4}));
}

TEST_CASE("The caller's own scale and overflow flag are read on the device", "[kernels]") {
  const Type type = GENERATE(Type::fp32, Type::fp64);
  const Array scale(type, {1024});
  const Array flag(type, {1});
  Rig rig(one_tensor({}));
  const Readout before = rig.readout();
  const Gradients gradients{{"w", {3072, 4096}}};

  rig.step(gradients, {.loss_scale = scale.view(), .overflow = flag.view()});
  rig.step(gradients, {.overflow = device_flag(-1)});
  rig.step({{"w", {1, infinity}}}, {.loss_scale = scale.view()});
  CHECK(rig.optimizer.report().skips == 3);
  CHECK(same_bits(rig.readout(), before));

  flag.write({0});
  rig.step(gradients, {.loss_scale = scale.view(), .overflow = flag.view()});
  CHECK(near({rig.optimizer.report().gradient_norm}, {5}));
  CHECK(near(rig.first_moment("w"), {0.3, 0.4}));
  CHECK(scale.read() == Values{1024});
  rig.step(gradients, {.overflow = device_flag(0)});
  CHECK(rig.optimizer.report().applied);
}

TEST_CASE("The gradient multiplier acts before clipping, for one step", "[kernels]") {
  Twin twin(one_tensor(GENERATE(Options{}, Options{.clip_norm = 2})));
  for (const double multiplier : {0.1, 1.0, -3.0, 0.0}) {
    CAPTURE(multiplier);
    CHECK(twin.step_both({{"w", {3, 4}}}, {.gradient_multiplier = multiplier}));
  }
}

TEST_CASE("set_next_step adds to the next call alone", "[kernels]") {
  Twin twin(one_tensor({.accumulation = {.calls = 2}}));
  const Gradients gradients{{"w", {3, 4}}};
  twin.optimizer.set_next_step({.gradient_multiplier = 0.5, .last_in_window = true});
  twin.step(gradients, {.gradient_multiplier = 3});
  twin.reference.step(gradients, {.gradient_multiplier = 1.5, .last_in_window = true});
  CHECK(twin.compare());
  CHECK(twin.step_both(gradients));
  CHECK(twin.step_both(gradients));
}

TEST_CASE("A step can be split", "[kernels]") {
  Rig rig(one_tensor({.clip_norm = 1, .loss_scaling = LossScaling{.initial = 2}}));
  const Readout before = rig.readout();
  rig.load({{"w", {6, 8}}});
  rig.optimizer.measure();
  CHECK(rig.optimizer.report().outcome == Outcome::measured);
  CHECK(near({rig.optimizer.report().gradient_norm}, {5}));
  CHECK(same_bits(rig.readout(), before));

  SECTION("and applied as measured") {
    rig.optimizer.apply();
    CHECK(near(rig.first_moment("w"), {0.06, 0.08}));
  }
  SECTION("and clipped by the caller's norm") {
    rig.optimizer.apply({.gradient_norm = 10});
    CHECK(near(rig.first_moment("w"), {0.03, 0.04}));
  }
  SECTION("and vetoed, which leaves the scale alone") {
    rig.optimizer.apply({.veto = true});
    CHECK(rig.optimizer.report().outcome == Outcome::skipped);
    CHECK(rig.optimizer.report().loss_scale == 2);
    CHECK(same_bits(rig.readout(), before));
  }
  SECTION("and given a norm that counts as an overflow") {
    rig.optimizer.apply({.gradient_norm = GENERATE(infinity, not_a_number)});
    CHECK(rig.optimizer.report().loss_scale == 1);
    CHECK(same_bits(rig.readout(), before));
  }
}

TEST_CASE("measure gives the norm even if steps do not measure", "[kernels]") {
  Rig rig(one_tensor({}));
  rig.load({{"w", {3, 4}}});
  rig.optimizer.measure();
  CHECK(near({rig.optimizer.report().gradient_norm}, {5}));
  rig.optimizer.apply();
  CHECK(near(rig.first_moment("w"), {0.3, 0.4}));
}

TEST_CASE("Random runs of overflows, windows and split steps follow the reference", "[kernels]") {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const Tuned tuned({.chunk_size = 16});
    Random random(seed);
    Options options{.skip_non_finite = true,
                    .accumulation = {.calls = 1 + static_cast<std::int64_t>(seed % 3),
                                     .mean = random.chance(0.5)}};
    if (random.chance(0.7)) options.clip_norm = random.uniform(0.1, 3);
    if (random.chance(0.7)) {
      options.loss_scaling = {.initial = 4, .interval = 2, .hysteresis = 2, .floor = 1};
    }
    const Problem problem = random_problem(random, 60, options);
    Twin twin(problem);
    for (int step = 0; step < 16; ++step) {
      Gradients gradients = random_gradients(random, problem, 4, 0.2);
      for (auto& [name, values] : gradients) {
        if (!values.empty() && random.chance(0.02)) values[random.below(values.size())] = infinity;
      }
      Call call{.gradient_multiplier = random.uniform(0.5, 2),
                .last_in_window = random.chance(0.3)};
      if (call.last_in_window) {
        call.overflow = random.chance(0.1);
        call.veto = random.chance(0.1);
        if (options.clip_norm && random.chance(0.3)) call.gradient_norm = random.uniform(0, 9);
        if (!options.loss_scaling && random.chance(0.5)) call.loss_scale = random.uniform(1, 9);
      }
      CAPTURE(seed, step);
      REQUIRE(twin.step_both(gradients, call));
    }
  }
}

}  // namespace
}  // namespace fusestep::test
