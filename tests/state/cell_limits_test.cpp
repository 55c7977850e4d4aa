// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

const Shape field_shape{5, 260};
constexpr std::size_t field_size = 1300;

TEST_CASE("Each cell takes its share of the step, within its bounds, under every rule", "[state]") {
  const Tuned tuned({.chunk_size = 1024, .gpu_walk_team = GENERATE(from_range(walks()))});
  Random random(1);
  Problem free = every_precision(random, {field_size});
  free.groups.push_back(
      random_group(random, "small lamb", Lamb{.lr = 0.1}, {"", Type::fp32}, {field_size}));
#if FUSESTEP_HAS_KOKKOS_KERNELS
  free.groups.push_back(
      random_group(random, "muon", Muon{.lr = 0.1}, {"", Type::fp32}, {field_size}));
#endif
  Values factors(field_size);
  Values lower(field_size);
  Values upper(field_size);
  for (std::size_t i = 0; i < field_size; ++i) {
    factors[i] = 0.5 * static_cast<double>(random.below(4));
    lower[i] = random.chance(0.5) ? -0.25 : -infinity;
    upper[i] = random.chance(0.5) ? 0.5 : infinity;
  }
  for (GroupSpec& group : free.groups) group.tensors[0].shape = field_shape;
  Problem limited = free;
  for (GroupSpec& group : limited.groups) {
    TensorSpec& tensor = group.tensors[0];
    group.options.upper_bound = 0.75;
    tensor.options.lower_bound =
        Array(tensor.type, lower, 0, field_shape, Spacing::ghost_cells).view();
    tensor.options.upper_bound = Array(tensor.type, upper, 0, field_shape).view();
    tensor.options.step_factor =
        Array(state_type(tensor.type), factors, 0, field_shape, Spacing::transposed).view();
  }

  // A frozen cell is as good as one whose weight and gradient are 0.
  const auto clear_frozen = [&](Values& values) {
    for (std::size_t i = 0; i < field_size; ++i) values[i] = factors[i] == 0 ? 0 : values[i];
  };
  for (GroupSpec& group : free.groups) clear_frozen(group.tensors[0].weights);
  for (GroupSpec& group : limited.groups) {  // the first weights key the random bits
    if (group.options.master == Master::stochastic_rounding) clear_frozen(group.tensors[0].weights);
  }
  Rig plain(free);
  Rig rig(limited);
  const Gradients gradients = random_gradients(random, free);
  Gradients of_free_cells = gradients;
  for (auto& [name, values] : of_free_cells) clear_frozen(values);
  plain.step(of_free_cells);
  rig.step(gradients);
  for (const GroupSpec& group : limited.groups) {
    const TensorSpec& tensor = group.tensors[0];
    CAPTURE(tensor.name);
    const Master master = group.options.master;
    const bool is_rounded = master == Master::none || master == Master::stochastic_rounding;
    const Values before = round_to(tensor.type, tensor.weights);
    Values expected = plain.state(tensor.name, State::master);
    Values distances(field_size);
    for (std::size_t i = 0; i < field_size; ++i) {
      const double moved = before[i] + factors[i] * (expected[i] - before[i]);
      expected[i] =
          factors[i] == 0 ? before[i] : std::clamp(moved, lower[i], std::min(upper[i], 0.75));
      if (factors[i] != 0 && factors[i] != 1) {
        distances[i] = 3 * spacing(is_rounded ? tensor.type : state_type(tensor.type), 1);
      }
    }
    CHECK(within(rig.state(tensor.name, State::master), expected, distances));
    const State moment = states_of(group.rule).at(1);
    CHECK(same_bits(rig.state(tensor.name, moment), plain.state(tensor.name, moment)));
  }
}

TEST_CASE("A factor of 0 keeps a cell whatever happens, and is read at every step", "[state]") {
  const Array factor(Type::fp32, {0, 0, 0, 1});
  const Array lower(Type::fp32, {2, 2, 2, -9});
  Rig rig(one_group(Sgd{.lr = 1, .weight_decay = 0.5},
                    {{.name = "w",
                      .weights = {-0.0, 1, infinity, 4},
                      .options = {.lower_bound = lower.view(), .step_factor = factor.view()}}}));
  rig.step({{"w", {1, not_a_number, 1, 1}}});
  CHECK(same_bits(rig.weights("w"), {-0.0, 1, infinity, 1}));
  factor.write({1, 0, 0, 0});
  rig.step({{"w", {1, 1, 1, 1}}});
  CHECK(same_bits(rig.weights("w"), {2, 1, infinity, 1}));
}

TEST_CASE("A profile along one axis bounds a whole field, through a stride of 0", "[state]") {
  const Kokkos::View<float*> profile("profile", 2);
  Array(profile).write({-1, -2});
  const Kokkos::View<const float**, Kokkos::LayoutStride> lower(profile.data(),
                                                                Kokkos::LayoutStride(2, 1, 3, 0));
  Rig rig(one_group(
      Sgd{.lr = 1},
      {{.name = "w", .weights = Values(6), .options = {.lower_bound = lower}, .shape = {2, 3}}}));
  rig.step({{"w", Values(6, 5)}});
  CHECK(rig.weights("w") == Values{-1, -1, -1, -2, -2, -2});
}

TEST_CASE("Limits that do not fit their weight are refused by name", "[state]") {
  const Array weight(Type::fp32, Values(3));
  const auto refuses = [&](const TensorOptions& options, const std::vector<std::string>& words) {
    const Group group = Group("group", Adam{}).add("field", weight.view(), {}, options);
    return refused([&] { Optimizer(Kokkos::DefaultExecutionSpace(), {group}); }, words);
  };
  CHECK(refuses({.lower_bound = Array(Type::fp32, Values(4)).view()},
                {"field", "lower_bound", "(4)"}));
  CHECK(refuses({.upper_bound = Array(Type::fp64, Values(3)).view()},
                {"field", "upper_bound", "fp64"}));
  CHECK(refuses({.step_factor = weight.view()}, {"field", "step_factor", "overlaps"}));

  const Array other(Type::fp32, Values(3));
  const Array mask(Type::fp32, Values(3));
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(),
                      {Group("group", Adam{})
                           .add("field", weight.view(), {}, {.step_factor = mask.view()})
                           .add("other", other.view(), {})});
  CHECK(
      refused([&] { optimizer.rebind("other", mask.view(), {}); }, {"field", "other", "overlaps"}));
}

}  // namespace
}  // namespace fusestep::test
