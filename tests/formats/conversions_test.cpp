// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <fusestep/float16.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

constexpr std::size_t patterns = 65536;

std::vector<std::uint16_t> all_patterns() {
  std::vector<std::uint16_t> bits(patterns);
  std::iota(bits.begin(), bits.end(), 0);
  return bits;
}

Values all_values(Type type) {
  Values values;
  for (const std::uint16_t bits : all_patterns()) values.push_back(decode(type, bits));
  return values;
}

/// Each finite number of the type, the tie above it, the floats beside that tie, and the extremes.
Values floats_to_round(Type type) {
  Values values{FLT_MAX, -FLT_MAX, FLT_TRUE_MIN, 1e5, -1e5, not_a_number};
  for (const std::uint32_t nan : {0x7FFFFFFFU, 0xFFFFFFFFU}) {
    values.push_back(std::bit_cast<float>(nan));
  }
  for (const double value : all_values(type)) {
    if (!std::isfinite(value)) continue;
    const auto tie = static_cast<float>(value + std::copysign(spacing(type, value) / 2, value));
    values.insert(values.end(),
                  {value, tie, std::nextafter(tie, -FLT_MAX), std::nextafter(tie, FLT_MAX)});
  }
  return values;
}

template <class Half>
void check_public_type(Type type) {
  Values widened;
  for (const std::uint16_t bits : all_patterns()) {
    widened.push_back(static_cast<float>(std::bit_cast<Half>(bits)));
  }
  CHECK(same_bits(widened, all_values(type)));

  Values inputs = floats_to_round(type);
  inputs.insert(inputs.end(), {infinity, -infinity});
  Values rounded;
  for (const double value : inputs) {
    rounded.push_back(decode(type, Half(static_cast<float>(value)).bits));
  }
  CHECK(same_bits(rounded, round_to(type, inputs)));
  // A NaN whose payload lies wholly in the bits that are dropped.
  CHECK(std::isnan(decode(type, Half(std::bit_cast<float>(0x7F800001U)).bits)));
}

/// Leaves the weights as they are, and stores the gradient as the moment.
constexpr Lion copying_rule{.lr = 0, .beta2 = 0};

TEST_CASE("The tests' own number formats give known values", "[formats]") {
  CHECK(Values{decode(Type::fp16, 0x3C00), decode(Type::fp16, 0x7BFF), decode(Type::fp16, 1),
               decode(Type::fp16, 0xFC00)} == Values{1, 65504, 0x1p-24, -infinity});
  CHECK(Values{decode(Type::bf16, 0x3F81), decode(Type::bf16, 0xC000), decode(Type::bf16, 1)} ==
        Values{1.0078125, -2, 0x1p-133});
  CHECK(round_to(Type::fp16, {65519, 65520, 2049, 2051}) == Values{65504, infinity, 2048, 2052});
  for (const Type type : {Type::fp16, Type::bf16}) {
    const Values values = all_values(type);
    CHECK(same_bits(Array(type, values).read(), values));
  }
}

TEST_CASE("Float16 converts all 65,536 patterns and rounds ties to even", "[formats]") {
  check_public_type<Float16>(Type::fp16);
}

TEST_CASE("BFloat16 converts all 65,536 patterns and rounds ties to even", "[formats]") {
  check_public_type<BFloat16>(Type::bf16);
}

TEST_CASE("Kernels widen all 65,536 patterns on each instruction set", "[formats]") {
  const Type type = GENERATE(Type::fp16, Type::bf16);
  const Values values = all_values(type);
  // The rule's arithmetic decides what becomes of infinities and subnormal moments.
  Values finite = values;
  Values moments = values;
  for (std::size_t i = 0; i < patterns; ++i) {
    if (std::isinf(values[i])) finite[i] = 0;
    if (std::abs(values[i]) < FLT_MIN) moments[i] = 0;
  }
  const Values zeros(patterns);
  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(type, set);
    const Tuned tuned({.instruction_set = set});
    Rig rig({{{"mastered", copying_rule, {{"mastered", zeros, type}}},
              {"plain", copying_rule, {{"plain", finite, type}}, {.master = Master::none}}}});
    rig.tensors.at("mastered").weight.write_bits(all_patterns());
    rig.optimizer.refresh_masters();
    CHECK(same_bits(rig.state("mastered", State::master), values));

    rig.tensors.at("mastered").gradient.write_bits(all_patterns());
    rig.optimizer.step();
    CHECK(near(rig.first_moment("mastered"), moments, 0));
    CHECK(same_bits(rig.weights("plain"), finite));
  }
}

TEST_CASE("Kernels round beside every tie on each instruction set", "[formats]") {
  const Type type = GENERATE(Type::fp16, Type::bf16);
  const Values masters = floats_to_round(type);
  const Values expected = round_to(type, masters);
  Problem problem = one_group(copying_rule, {{"w", Values(masters.size()), type}});
  problem.groups[0].options.master_follows_weight = false;  // so that each weight is rounded anew
  for (const detail::InstructionSet set : instruction_sets()) {
    CAPTURE(type, set);
    const Tuned tuned({.instruction_set = set});
    Rig rig(problem);
    rig.write_state("w", State::master, masters);
    CHECK(same_bits(rig.weights("w"), expected));

    rig.tensors.at("w").weight.write_bits(std::vector<std::uint16_t>(masters.size(), 1));
    rig.optimizer.step();
    CHECK(same_bits(rig.weights("w"), expected));
  }
}

}  // namespace
}  // namespace fusestep::test
