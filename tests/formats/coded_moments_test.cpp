// SPDX-License-Identifier: Apache-2.0
#include "support/tools.hpp"
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

constexpr std::size_t least_coded = 4096;

Problem coded(const Rule& rule, std::size_t size = least_coded, Type type = Type::fp32) {
  Problem problem = one_group(rule, {{"w", Values(size), type}});
  problem.groups[0].options.moments = Moments::int8;
  return problem;
}

double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// The reference forms LAMB's norm and update from the stored moments, so this checks both passes.
TEST_CASE("8-bit moments follow the reference, through windows, clipping and a skip", "[formats]") {
  Random random(1);
  const Problem problem = every_coded_kind(
      random,
      {.clip_norm = 9, .loss_scaling = LossScaling{.initial = 4}, .accumulation = {.calls = 2}});
  Twin twin(problem);
  for (int call = 0; call < 8; ++call) {
    CAPTURE(call);
    REQUIRE(twin.step_both(random_gradients(random, problem), {.overflow = call == 2}));
  }
  CHECK(twin.optimizer.report().steps == 3);
}

TEST_CASE("8-bit moments are the same bits on any threads, instruction set and walk", "[formats]") {
  Random random(2);
  Problem problem = every_coded_kind(random);
  std::vector<Gradients> calls;
  for (int call = 0; call < 3; ++call) {
    calls.push_back(random_gradients(random, problem));
    // Over 40 powers of two, so that both ends of a group's range are used.
    for (const char* name : {"coded0.0", "coded2.0", "coded3.0"}) {
      for (double& value : calls.back().at(name)) value = std::ldexp(value, -int(random.below(40)));
    }
  }
  calls[1].at("coded0.0")[100] = not_a_number;
  calls[1].at("coded0.0")[900] = infinity;
  const auto run = [&](const detail::Tuning& tuning, int threads) {
    const Tuned tuned(tuning);
    Rig rig(problem, with_threads(threads));
    for (const Gradients& gradients : calls) rig.step(gradients);
    return rig.readout();
  };
  const Readout expected = run({.chunk_size = 512}, 1);
  for (const detail::InstructionSet set : instruction_sets()) {
    CHECK(same_bits(run({.chunk_size = 512, .instruction_set = set}, 3), expected));
  }
  problem.groups.pop_back();  // a GPU sums LAMB's norms in another order
  const int team = has_threads ? 2 : 1;
  CHECK(same_bits(run({.gpu_walk_team = team}, team), run({.chunk_size = 48}, 1)));
}

TEST_CASE("Adam's two 8-bit moments take at most 2.2 bytes a weight", "[formats]") {
  constexpr std::size_t count = 200'000;
  const Model model(coded(Adam{}, count));
  const Activity activity =
      watch([&] { Optimizer(Kokkos::DefaultExecutionSpace(), model.groups).step(); });
  CHECK(activity.peak_bytes >= 2.0 * count);
  CHECK(activity.peak_bytes <= 2.2 * count);
}

TEST_CASE("Small tensors and fp64 tensors keep full moments", "[formats]") {
  const auto [size, type, is_full] =
      GENERATE(table<std::size_t, Type, bool>({{least_coded - 1, Type::fp32, true},
                                               {least_coded, Type::fp64, true},
                                               {least_coded, Type::fp32, false}}));
  Rig rig(coded(Adam{}, size, type));
  const Values fine(size, 1 + 0x1p-20);
  rig.write_state("w", State::first_moment, fine);
  CHECK((rig.first_moment("w") == fine) == is_full);
}

TEST_CASE("An 8-bit second moment decays at its true rate", "[formats]") {
  Rig rig(coded(Adam{}));
  rig.write_state("w", State::second_moment, Values(least_coded, 1));
  for (int step = 0; step < 2000; ++step) rig.optimizer.step();
  const Values second = rig.state("w", State::second_moment);
  CHECK(near(Values{mean_of(second)}, {std::pow(0.999, 2000)}, 0.03));
  CHECK(std::ranges::max(second) < 0.7);
}

TEST_CASE("An outlier of a million does not blow up its neighbours' updates", "[formats]") {
  const bool is_lamb = GENERATE(false, true);
  const bool lasts = GENERATE(false, true);
  constexpr double lr = 0.01;
  Problem problem =
      coded(is_lamb ? Rule(Lamb{.lr = lr, .eps = 1e-12}) : Adam{.lr = lr, .eps = 1e-12});
  problem.groups[0].tensors[0].options.use_trust_ratio = false;
  Rig rig(problem);
  Random random(3);
  Values before = rig.weights("w");
  double largest_move = 0;
  for (int step = 0; step < 60; ++step) {
    // One element in 16 gets a huge gradient. The others' gradients stop half-way, so their first
    // moments are then divided by second moments that get no new input.
    Values gradient = random.values(least_coded, step < 30 ? 1e-3 : 0);
    for (std::size_t i = 5; i < least_coded && (lasts || step == 10); i += 16) gradient[i] = 1e3;
    rig.step({{"w", gradient}});
    const Values after = rig.weights("w");
    for (std::size_t i = 0; i < least_coded; ++i) {
      const double move = std::abs(after[i] - before[i]);
      largest_move = std::isnan(move) ? infinity : std::max(largest_move, move);
    }
    before = after;
  }
  // Exact Adam moves by about lr. A vanished second moment would move by 1e9 times that.
  CHECK(largest_move > 0.5 * lr);
  CHECK(largest_move < 2 * lr);
}

TEST_CASE("8-bit state that is read and written back continues the run to the bit", "[formats]") {
  Random random(4);
  const Problem problem = coded(Adam{.lr = 0.1}, least_coded + 3);
  Rig source(problem);
  for (int step = 0; step < 3; ++step) source.step(random_gradients(random, problem));
  Rig target(problem);
  for (const State kind : states_of(Adam{})) target.write_state("w", kind, source.state("w", kind));
  target.optimizer.set_step_count("w", 3);
  target.optimizer.set_steps(3);
  const Gradients gradients = random_gradients(random, problem);
  for (Rig* rig : {&source, &target}) rig->step(gradients);
  CHECK(same_bits(target.readout(), source.readout()));

  target.optimizer.reset_state("w");
  CHECK(same_bits(target.state("w", State::second_moment), Values(least_coded + 3)));
}

}  // namespace
}  // namespace fusestep::test
