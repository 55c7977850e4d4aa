// SPDX-License-Identifier: Apache-2.0
#include "support/graphs.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <fusestep/multi_tensor.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <cmath>
#include <utility>

namespace fusestep::test {
namespace {

using Device = Kokkos::DefaultExecutionSpace;

/// The state that a caller of the stateless entries owns: gradients, weights and moments.
struct Lists {
  Lists(const GroupSpec& group, const Gradients& gradients, Type moment_type, std::size_t moments)
      : arrays(2 + moments) {
    for (const TensorSpec& tensor : group.tensors) {
      arrays[0].emplace_back(tensor.gradient_type(), gradients.at(tensor.name), tensor.offset);
      arrays[1].emplace_back(tensor.type, tensor.weights, tensor.offset);
      for (std::size_t list = 2; list < arrays.size(); ++list) {
        arrays[list].emplace_back(moment_type, Values(tensor.weights.size()), list);
      }
    }
  }

  [[nodiscard]] std::vector<ViewList> views() const {
    std::vector<ViewList> lists;
    for (const std::vector<Array>& list : arrays) {
      std::vector<AnyView> views(list.size());
      std::ranges::transform(list, views.begin(), &Array::view);
      lists.emplace_back(views);
    }
    return lists;
  }

  [[nodiscard]] Readout readout() const {
    Readout all;
    for (const std::vector<Array>& list : arrays) {
      for (const Array& array : list) all.emplace(std::to_string(all.size()), array.read());
    }
    return all;
  }

  std::vector<std::vector<Array>> arrays;
};

void step_with(const Rule& rule, const Lists& lists, std::int64_t step, std::int64_t chunk_size,
               const AnyView& flag) {
  if (rule.name() == Lion::rule_name) {
    const auto lion = rule.as<Lion>();
    multi_tensor_lion(Device(), chunk_size, flag, lists.views(), lion.lr, lion.beta1, lion.beta2,
                      step, lion.weight_decay);
  } else {
    const auto adam = rule.as<Adam>();
    multi_tensor_adam(Device(), chunk_size, flag, lists.views(), adam.lr, adam.beta1, adam.beta2,
                      adam.eps, step, adam.decoupled_decay ? 1 : 0, adam.bias_correction ? 1 : 0,
                      adam.weight_decay);
  }
}

/// Compares `array` with `expected` to its own precision, and continues the reference from it.
Verdict follows(const Array& array, Values& expected) {
  const Type type = array.type();
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  Values distances = expected;
  for (double& distance : distances) {
    distance = spacing(type, distance) / 2 + largest * (type == Type::fp64 ? 1e-12 : 1e-5);
  }
  Verdict verdict = within(array.read(), expected, distances);
  if (!array.guards_intact()) verdict.difference = "a write beside the array";
  expected = array.read();
  return verdict;
}

std::vector<Rule> stateless_rules() { return {all_rules()[0], all_rules()[1], all_rules()[3]}; }

TEST_CASE("A second moment in fp16 does not vanish under its first", "[step]") {
  const Adam adam{.lr = 0.1};
  const Lists lists({"group", adam, {{"w", {1}, Type::fp16}}}, {{"w", {0x1p-10}}}, Type::fp16, 2);
  step_with(adam, lists, 1, 1, {});
  CHECK(near(lists.arrays[1][0].read(), Values{0.9}, 1e-3));
  lists.arrays[0][0].write({0});
  step_with(adam, lists, 2, 1, {});
  // Exact arithmetic takes off another 0.067.
  const double weight = lists.arrays[1][0].read()[0];
  CHECK((weight > 0.833 && weight < 0.9));
}

TEST_CASE("The stateless entries follow the reference in every mix of types", "[step]") {
  const Tuned tuned({.chunk_size = 64, .gpu_walk_team = GENERATE(from_range(walks()))});
  const bool narrow_moments = GENERATE(false, true);
  for (const Rule& rule : stateless_rules()) {
    for (const Precision& precision : all_precisions()) {
      if (precision.master != Master::float32) continue;
      CAPTURE(rule.name(), precision.name, narrow_moments);
      Random random(22);
      const Problem problem{{random_group(random, "w", rule, precision, {150, 0, 33})}};
      Gradients gradients = random_gradients(random, problem, 64);
      const std::vector<State> states = states_of(rule);
      const Lists lists(problem.groups[0], gradients,
                        narrow_moments ? precision.type : state_type(precision.type),
                        states.size() - 1);
      Reference reference(problem);
      Verdict verdict;
      for (std::int64_t step = 1; step <= 3; ++step) {
        step_with(rule, lists, step, 65536, device_flag(0));
        reference.step(gradients);
        const Gradients given = std::exchange(gradients, random_gradients(random, problem, 64));
        for (std::size_t index = 0; index < reference.tensors.size(); ++index) {
          ReferenceTensor& tensor = reference.tensors[index];
          for (std::size_t list = 0; list < states.size(); ++list) {
            verdict.require(follows(lists.arrays[list + 1][index], tensor.state[states[list]]),
                            name_of(states[list]));
          }
          const Array& gradient = lists.arrays[0][index];
          verdict.require(same_bits(gradient.read(), given.at(tensor.spec.name)), "gradient");
          gradient.write(gradients.at(tensor.spec.name));
        }
      }
      CHECK(verdict);
    }
  }
}

TEST_CASE("The stateless entries give an optimizer's bits, whatever the chunk size", "[step]") {
  const std::int64_t chunk_size = GENERATE(1, 7, 65536);
  for (const Rule& rule : stateless_rules()) {
    Random random(23);
    const Problem problem{{random_group(random, "w", rule, {"fp32", Type::fp32}, {100})}};
    const Gradients gradients = random_gradients(random, problem);
    const Lists lists(problem.groups[0], gradients, Type::fp32, states_of(rule).size() - 1);
    Rig rig(problem);
    for (std::int64_t step = 1; step <= 3; ++step) {
      step_with(rule, lists, step, chunk_size, {});
      rig.step(gradients);
    }
    CHECK(same_bits(lists.arrays[1][0].read(), rig.weights("w.0")));
  }
}

TEST_CASE("A set flag makes the stateless entries change nothing", "[step]") {
  for (const Rule& rule : stateless_rules()) {
    const Lists lists({"group", rule, {{"w", {1, 2}}}}, {{"w", {1, 1}}}, Type::fp32,
                      states_of(rule).size() - 1);
    const Readout before = lists.readout();
    step_with(rule, lists, 1, 64, device_flag(1));
    step_with(rule, lists, 1, 64, Array(Type::fp32, {0.5}).view());
    step_with(rule, lists, 1, 64, Array(Type::fp64, {-1}).view());
    CHECK(same_bits(lists.readout(), before));
  }
}

TEST_CASE("The stateless entries take vectors of Views, and empty ones", "[step]") {
  using Views = std::vector<Kokkos::View<float*>>;
  const auto fresh = [](double value) {
    Views views{Kokkos::View<float*>("array", 1)};
    Array(views[0]).write({value});
    return views;
  };
  const Views weights = fresh(1);
  multi_tensor_adam(Device(), 65536, {}, {fresh(1), weights, fresh(0), fresh(0)}, 0.1, 0.9, 0.999,
                    1e-8, 1, 1, 1, 0);
  CHECK(near(Array(weights[0]).read(), {0.9}));
  CHECK_NOTHROW(multi_tensor_lion(Device(), 1, {}, {Views(), Views(), Views()}, 1, 0, 0, 1, 0));
}

/// Weights of 0 with gradients of 1, so that each step of Lion takes off its rate.
Lists unit_gradients(const std::vector<std::size_t>& sizes, std::size_t moments) {
  GroupSpec group{"group", Lion{}};
  Gradients gradients;
  for (const std::size_t size : sizes) {
    group.tensors.push_back({std::to_string(gradients.size()), Values(size)});
    gradients[group.tensors.back().name] = Values(size, 1);
  }
  return {group, gradients, Type::fp32, moments};
}

Verdict all_weights_are(const Lists& lists, double expected) {
  Verdict verdict;
  for (const Array& weight : lists.arrays[1]) {
    verdict.require(near(weight.read(), Values(weight.size(), expected)), "a weight");
  }
  return verdict;
}

TEST_CASE("After one call with each list, the stateless entries allocate nothing", "[step]") {
  const Lists many = unit_gradients(std::vector<std::size_t>(100, 3), 2);
  const Lists large = unit_gradients({0, 20000, 0, 0, 5, 0}, 1);
  const auto step_both = [&](std::int64_t step) {
    step_with(Adam{.lr = 0.5}, many, step, 64, {});
    step_with(Lion{.lr = 0.5}, large, step, 64, {});
  };
  step_both(1);
  const Activity activity = watch([&] {
    CHECK(refused([&] { step_both(0); }, {"step"}));
    step_both(2);
  });
  CHECK(activity.allocations.empty());
  CHECK(activity.fences == std::vector<std::string>(2, "FuseStep::multi_tensor::step"));
  CHECK(all_weights_are(many, -1));
  CHECK(all_weights_are(large, -1));
}

TEST_CASE("The forms that only enqueue do not wait, and can share a workspace", "[step]") {
  const Lists of_adam = unit_gradients(std::vector<std::size_t>(100, 3), 2);
  const Lists of_lion = unit_gradients({20000, 5}, 1);
  MultiTensorWorkspace workspace{Device()};
  const auto step_both = [&](std::int64_t step) {
    enqueue_multi_tensor_lion(workspace, 64, {}, of_lion.views(), 0.25, 0.9, 0.99, step, 0);
    enqueue_multi_tensor_adam(workspace, 64, {}, of_adam.views(), 0.5, 0.9, 0.999, 1e-8, step, 1, 1,
                              0);
  };
  step_both(1);
  const Activity activity = watch([&] {
    for (std::int64_t step = 2; step <= 4; ++step) step_both(step);
  });
  CHECK(activity.allocations.empty());
  CHECK(activity.copies.empty());
  CHECK(activity.fences.empty());
  CHECK(all_weights_are(of_adam, -2));
  CHECK(all_weights_are(of_lion, -1));
}

TEST_CASE("A graph replays an enqueued stateless step, whatever came after it", "[step][graph]") {
  Graphs graphs;
  const Lists captured = unit_gradients({3, 9000}, 1);
  const Lists larger = unit_gradients(std::vector<std::size_t>(50, 2), 1);
  MultiTensorWorkspace workspace{Device()};
  const auto step = [&](const Lists& lists) {
    enqueue_multi_tensor_lion(workspace, 64, {}, lists.views(), 1, 0.9, 0.99, 1, 0);
  };
  step(captured);
  const Replay replay = graphs.capture([&] {
    step(captured);
    CHECK(refused([&] { enqueue_multi_tensor_adam(workspace, 64, {}, {}, 1, 0, 0, 1, 1, 1, 1, 0); },
                  {"graph", "bias correction"}));
    CHECK(refused([&] { step(larger); }, {"graph", "allocates"}));
    CHECK(refused([&] { step_with(Lion{}, captured, 1, 64, {}); }, {"graph", "enqueue_multi"}));
  });
  step(larger);
  replay();
  replay();
  CHECK(all_weights_are(captured, -3));
  CHECK(all_weights_are(larger, -1));
}

TEST_CASE("The stateless entries refuse bad arguments and change nothing", "[step]") {
  const Lists good({"group", Adam{}, {{"a", {1, 2}}, {"b", {3}}}}, {{"a", {1, 1}}, {"b", {1}}},
                   Type::fp32, 2);
  const Readout before = good.readout();
  struct Arguments {
    std::int64_t chunk_size = 64;
    AnyView flag{};
    double lr = 0.1;
    std::int64_t step = 1;
    int mode = 1;
    int bias_correction = 1;
  };
  const auto refuses = [](const Lists& lists, const Arguments& a, const std::string& word) {
    return refused(
        [&] {
          multi_tensor_adam(Device(), a.chunk_size, a.flag, lists.views(), a.lr, 0.9, 0.999, 1e-8,
                            a.step, a.mode, a.bias_correction, 0);
        },
        {word});
  };
  CHECK(refuses(good, {.chunk_size = 0}, "chunk_size"));
  CHECK(refuses(good, {.flag = good.arrays[0][0].view()}, "noop_flag"));
  CHECK(refuses(good, {.lr = not_a_number}, "lr"));
  CHECK(refuses(good, {.step = 0}, "step"));
  CHECK(refuses(good, {.mode = 2}, "mode"));
  CHECK(refuses(good, {.bias_correction = -1}, "bias_correction"));
  CHECK(refused([&] { step_with(Lion{}, good, 1, 64, {}); }, {"lists"}));

  Lists bad = good;
  SECTION("a short list") { bad.arrays[3].pop_back(); }
  SECTION("a missing list") { bad.arrays.pop_back(); }
  SECTION("a wrong size") { bad.arrays[2][1] = Array(Type::fp32, {0, 0}); }
  SECTION("a wrong type") { bad.arrays[3][1] = Array(Type::bf16, {0}); }
  CHECK(refuses(bad, {}, "expected"));
  CHECK(same_bits(good.readout(), before));
}

}  // namespace
}  // namespace fusestep::test
