// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

Problem one_weight(const Options& options, Type type = Type::fp32) {
  return one_group(Adam{.lr = 0.1}, {{"w", {1}, type}}, options);
}

TEST_CASE("A window makes one update of its sum or its mean", "[state]") {
  const bool mean = GENERATE(false, true);
  Rig rig(one_weight({.accumulation = {.calls = 3, .mean = mean}}));
  const Readout before = rig.readout();
  for (const std::int64_t call : {1, 2}) {
    rig.step({{"w", {static_cast<double>(call)}}});
    CHECK(rig.optimizer.report().outcome == Outcome::accumulating);
    CHECK(rig.optimizer.report().window_calls == call);
    CHECK(same_bits(rig.readout(), before));
  }
  rig.step({{"w", {6}}});
  CHECK(rig.optimizer.report().applied);
  CHECK(rig.optimizer.report().window_calls == 0);
  CHECK(near(rig.first_moment("w"), {mean ? 0.3 : 0.9}));
}

TEST_CASE("Windows follow the reference in every rule and precision", "[state]") {
  const Tuned tuned({.chunk_size = 32});
  const Options options =
      GENERATE(Options{.accumulation = {.calls = 2, .mean = true}},
               Options{.clip_norm = 1, .accumulation = {.calls = 2, .in_gradient_type = true}});
  Random random(14);
  const Problem problem = every_kind(random, {45}, options);
  Twin twin(problem);
  for (int call = 0; call < 4; ++call) {
    REQUIRE(twin.step_both(random_gradients(random, problem, 1, 0.3)));
  }
}

TEST_CASE("16-bit gradients add up in fp32 unless asked otherwise", "[state]") {
  const bool narrow = GENERATE(false, true);
  Rig rig(one_weight({.accumulation = {.calls = 512, .in_gradient_type = narrow}}, Type::bf16));
  rig.load({{"w", {1}}});
  for (int call = 0; call < 512; ++call) rig.optimizer.step();
  // In bf16, 256 + 1 is 256.
  CHECK(near(rig.first_moment("w"), {narrow ? 25.6 : 51.2}));
}

TEST_CASE("An fp16 sum beyond fp16's range is no overflow", "[state]") {
  Rig rig(one_weight({.skip_non_finite = true, .accumulation = {.calls = 2}}, Type::fp16));
  for (int call = 0; call < 2; ++call) rig.step({{"w", {60000}}});
  CHECK(near(rig.first_moment("w"), {12000}));
}

TEST_CASE("A non-finite gradient in any call discards the window", "[state]") {
  const Values window =
      GENERATE(Values{1, not_a_number}, Values{not_a_number, 1}, Values{infinity, -infinity});
  Rig rig(one_weight({.loss_scaling = LossScaling{.initial = 2}, .accumulation = {.calls = 2}}));
  rig.step({{"w", {window[0]}}});
  CHECK(rig.optimizer.report().outcome == Outcome::accumulating);
  CHECK(rig.optimizer.report().loss_scale == 2);
  rig.step({{"w", {window[1]}}});
  CHECK(rig.optimizer.report().outcome == Outcome::skipped);
  CHECK(rig.optimizer.report().loss_scale == 1);

  for (int call = 0; call < 2; ++call) rig.step({{"w", {1}}});
  CHECK(near(rig.weights("w"), {0.9}));
  CHECK(near(rig.first_moment("w"), {0.2}));
}

TEST_CASE("The caller's overflow flag in any call discards the window", "[state]") {
  const int flagged = GENERATE(0, 1);
  Rig rig(one_weight({.accumulation = {.calls = 2}}));
  for (int call = 0; call < 4; ++call) {
    rig.step({{"w", {1}}}, {.overflow = device_flag(call == flagged ? 1 : 0)});
  }
  CHECK(rig.optimizer.report().skips == 1);
  CHECK(near(rig.first_moment("w"), {0.2}));
}

TEST_CASE("A window can be closed early, and its mean is over the calls it held", "[state]") {
  Rig rig(one_weight({.clip_norm = 100, .accumulation = {.calls = 5, .mean = true}}));
  rig.step({{"w", {1}}}, {.gradient_multiplier = 7});  // only the closing call's counts
  SECTION("with the last gradient") {
    rig.step({{"w", {3}}}, {.gradient_multiplier = 2, .last_in_window = true});
  }
  SECTION("after it") {
    rig.step({{"w", {3}}});
    rig.load({{"w", {not_a_number}}});
    rig.optimizer.close_window({.gradient_multiplier = 2});
  }
  CHECK(rig.optimizer.report().applied);
  CHECK(near({rig.optimizer.report().gradient_norm}, {4}));
  CHECK(near(rig.first_moment("w"), {0.4}));

  for (int call = 0; call < 5; ++call) {
    CHECK(rig.optimizer.report().steps == 1);
    rig.step({{"w", {1}}});
  }
  CHECK(near(rig.first_moment("w"), {0.46}));
}

TEST_CASE("close_window does nothing when no window is open", "[state]") {
  Rig rig(one_weight({.clip_norm = 1, .accumulation = {.calls = GENERATE(1, 2)}}));
  rig.step({{"w", {3}}}, {.last_in_window = true});
  const Readout before = rig.readout_with_report();
  rig.optimizer.close_window();
  CHECK(same_bits(rig.readout_with_report(), before));
}

TEST_CASE("A tensor with a gradient in any call of a window is updated", "[state]") {
  Rig rig(one_group(Adam{.lr = 0.1},
                    {{"first", {1}}, {"middle", {1}}, {"last", {1}}, {"never", {1}}},
                    {.skip_non_finite = true, .accumulation = {.calls = 3}}));
  for (const char* name : {"first", "middle", "last"}) rig.step({{name, {2}}});
  for (int call = 0; call < 3; ++call) rig.step({});
  for (const char* name : {"first", "middle", "last"}) {
    CHECK(near(rig.first_moment(name), {0.2}));
    CHECK(rig.optimizer.step_count(name) == 1);
  }
  CHECK(rig.optimizer.step_count("never") == 0);
}

TEST_CASE("Split steps accumulate as whole ones do", "[state]") {
  const Problem problem = one_weight({.clip_norm = 1, .accumulation = {.calls = 2}});
  Rig whole(problem);
  Rig split(problem);
  for (const double gradient : {1, 2, 3, -5}) {
    whole.step({{"w", {gradient}}});
    split.load({{"w", {gradient}}});
    split.optimizer.measure();
    split.optimizer.apply();
    CHECK(same_bits(split.readout_with_report(), whole.readout_with_report()));
  }
}

}  // namespace
}  // namespace fusestep::test
