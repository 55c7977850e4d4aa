// SPDX-License-Identifier: Apache-2.0
// A CPU's loop over bundles against the scalar conversions, which the other tests check against the
// reference. The GPU walk uses those, and so does an x86's baseline.

#include "support/custom_rules.hpp"
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <bit>
#include <cmath>
#include <cstdint>

namespace fusestep::test {
namespace {

/// Draws from all floats, favouring those at which some conversion changes how it rounds.
Values awkward_values(Random& random, std::size_t count) {
  constexpr std::uint32_t uppers[]{0,      1,      0x007F, 0x0080, 0x3380, 0x3880, 0x3F80,
                                   0x3F81, 0x477F, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF};
  constexpr std::uint32_t lowers[]{0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF};
  const auto pick = [&](const auto& special) {
    return random.chance(0.5) ? special[random.below(std::size(special))]
                              : static_cast<std::uint32_t>(random.below(0x10000));
  };
  Values values = random.values(count);
  for (double& value : values) {
    const std::uint32_t sign = random.chance(0.5) ? 0x80000000U : 0;
    const std::uint32_t upper = pick(uppers) << 16U;
    if (random.chance(0.3)) value = std::bit_cast<float>(sign | upper | pick(lowers));
  }
  return round_to(Type::fp32, values);
}

Problem every_bundle_format(Random& random, Moments moments) {
  std::vector<Rule> rules = all_rules();
  std::erase_if(rules, [](const Rule& rule) { return rule.name() == Lamb::rule_name; });
  rules.insert(rules.end(), {delayed_descent(0.5), plain_descent(0.5)});
  Problem problem;
  for (const Rule& rule : rules) {
    for (const Precision& precision : all_precisions()) {
      if (precision.type == Type::fp64 || (precision.fp32_gradient && random.chance(0.7))) continue;
      const std::size_t size = moments == Moments::int8 ? 4096 + 70 : 256 + 70;
      GroupSpec group = random_group(random, precision.name + std::to_string(problem.groups.size()),
                                     rule, precision, {size});
      group.options.master_follows_weight = random.chance(0.5);
      problem.groups.push_back(group);
      if (random.chance(0.8)) continue;
      group.options.upper_bound = 0.5;
      group.tensors[0].name = group.name += " bounded";
      problem.groups.push_back(group);
    }
  }
  return with_moments(problem, moments);
}

TEST_CASE("Bundles give the scalar conversions' bits for any numbers, in every format",
          "[formats]") {
  const Moments moments = GENERATE(Moments::full, Moments::bfloat16, Moments::int8);
  CAPTURE(moments);
  const auto run = [&](const detail::Tuning& tuning) {
    const Tuned tuned(tuning);
    Random random(1 + static_cast<unsigned>(moments));
    const Problem problem = every_bundle_format(random, moments);
    Rig rig(problem);
    Gradients gradients;
    for (const auto& [name, tensor] : rig.tensors) {
      const std::size_t size = tensor.weight.size();
      rig.write_state(name, State::master, awkward_values(random, size));
      // An edit, which some of the masters follow. Others keep a remainder that no longer fits.
      Values weights = tensor.weight.read();
      const Values edits = awkward_values(random, size);
      for (std::size_t i = 0; i < size; i += 3) weights[i] = edits[i];
      tensor.weight.write(weights);
      gradients[name] = awkward_values(random, size);
    }
    for (int step = 0; step < 2; ++step) rig.step(gradients);
    return rig.readout();
  };
  if (!has_gpu_walk && instruction_sets().size() == 1) SKIP("this build has one way only");
  const Readout expected =
      run({.instruction_set = detail::InstructionSet::baseline, .gpu_walk_team = 1});
  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(set);
    CHECK(same_bits(run({.instruction_set = set}), expected));
  }
}

// One awkward number would make all of a tensor NaN, so LAMB gets ordinary ones.
TEST_CASE("LAMB's bundles give the scalar conversions' bits in every format", "[formats]") {
  if (instruction_sets().size() == 1) SKIP("this processor has one way only");
  const Moments moments = GENERATE(Moments::full, Moments::bfloat16, Moments::int8);
  Random random(5);
  Problem problem;
  for (const Precision& precision : all_precisions()) {
    for (const bool of_master : {true, false}) {
      const Lamb lamb{.lr = 0.05, .weight_decay = 0.1, .norm_of_master = of_master};
      problem.groups.push_back(random_group(random, precision.name + std::to_string(of_master),
                                            lamb, precision,
                                            {moments == Moments::int8 ? 4200U : 700U}));
    }
  }
  problem = with_moments(problem, moments);
  const Gradients gradients = random_gradients(random, problem);
  const auto run = [&](detail::InstructionSet set) {
    const Tuned tuned({.instruction_set = set});
    Rig rig(problem);
    for (int step = 0; step < 2; ++step) rig.step(gradients);
    return rig.readout_with_report();
  };
  const Readout expected = run(detail::InstructionSet::baseline);
  for (const detail::InstructionSet set : instruction_sets()) {
    if (set != detail::InstructionSet::baseline) CHECK(same_bits(run(set), expected));
  }
}

}  // namespace
}  // namespace fusestep::test
