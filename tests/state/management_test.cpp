// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cmath>
#include <utility>

namespace fusestep::test {
namespace {

Problem two_ones(const Options& options = {}) {
  return one_group(Adam{.lr = 0.1}, {{"a", {1}}, {"b", {1}}}, options);
}

const Gradients both{{"a", {1}}, {"b", {1}}};

TEST_CASE("Before the first step the report is blank and the state zero", "[state]") {
  Twin twin(two_ones());
  CHECK(twin.optimizer.report().outcome == Outcome::none);
  CHECK(twin.compare());
}

TEST_CASE("A tensor's step count stands still until it has a gradient", "[state]") {
  Rig rig(two_ones());
  rig.step({{"a", {1}}});
  rig.step({{"a", {1}}});
  rig.step(both);
  CHECK(near(rig.weights("a"), {0.7}));
  CHECK(near(rig.weights("b"), {0.9}));
  CHECK(rig.optimizer.step_count("a") == 3);
  CHECK(rig.optimizer.step_count("b") == 1);
}

TEST_CASE("A tensor without a gradient keeps every bit, despite decay and bounds", "[state]") {
  Random random(6);
  Problem problem = every_kind(random, {20}, {.clip_norm = 1});
  Rig rig(problem);
  rig.step(random_gradients(random, problem));
  for (GroupSpec& group : problem.groups) {
    group.options.upper_bound = 0;
    rig.optimizer.set_group_options(group.name, group.options);
  }
  Readout expected = rig.readout();
  expected["steps"] = {2};
  rig.step({});
  CHECK(same_bits(rig.readout(), expected));
}

TEST_CASE("zero_grad fills every bound gradient and nothing else", "[state]") {
  const Tuned tuned({.chunk_size = 16});
  Random random(7);
  const Problem problem = every_kind(random, {0, 37});
  Rig rig(problem);
  rig.step(random_gradients(random, problem, 1, 0.3));
  const Readout before = rig.readout();
  rig.optimizer.zero_grad();
  Verdict verdict = same_bits(rig.readout(), before);
  for (const auto& [name, tensor] : rig.tensors) {
    verdict.require(same_bits(tensor.gradient.read(), Values(tensor.gradient.size())), name);
  }
  CHECK(verdict);
}

TEST_CASE("Step counts pass the limits of narrow counters", "[state]") {
  const std::int64_t count = GENERATE(256LL, 1LL << 24, (1LL << 31) - 1, 1LL << 32);
  for (const Rule& rule : all_rules()) {
    Twin twin(one_group(rule, {{"w", {1}}}));
    twin.optimizer.set_step_count("w", count);
    twin.optimizer.set_steps(count);
    twin.reference.tensor("w").steps = twin.reference.report.steps = count;
    CHECK(twin.step_both({{"w", {1}}}));
    CHECK(twin.optimizer.step_count("w") == count + 1);
  }
}

TEST_CASE("State written into a new optimizer continues the run to the bit", "[state]") {
  const Tuned tuned({.chunk_size = 16});
  Random random(8);
  Problem problem = every_kind(random, {37});
  // Only a checkpoint carries the key of their random bits.
  std::erase_if(problem.groups, [](const GroupSpec& group) {
    return group.options.master == Master::stochastic_rounding;
  });
  Rig first(problem);
  for (int step = 0; step < 3; ++step) first.step(random_gradients(random, problem, 1, 0.3));

  Rig second(problem);
  second.optimizer.set_steps(3);
  for (const auto& [name, tensor] : first.tensors) {
    for (const State kind : tensor.states) second.write_state(name, kind, first.state(name, kind));
    for (const auto& [array, type, shape] : tensor.other_arrays) {
      Values values = first.rule_state(name, array);
      const Array copy(type, values, 0, shape);
      const Kokkos::View<double, Kokkos::HostSpace> number(values.data());
      second.optimizer.write_rule_state(name, array, shape.empty() ? AnyView(number) : copy.view());
    }
    second.optimizer.set_step_count(name, first.optimizer.step_count(name));
  }
  const Gradients gradients = random_gradients(random, problem);
  first.step(gradients);
  second.step(gradients);
  CHECK(same_bits(second.readout(), first.readout()));
}

TEST_CASE("reset_state zeroes one tensor's moments and count, and keeps its master", "[state]") {
  for (const Rule& rule : all_rules()) {
    Rig rig(one_group(rule, {{"a", {1, 2}, Type::bf16}, {"b", {3}, Type::bf16}}));
    rig.step({{"a", {1, 1}}, {"b", {1}}});
    Readout expected = rig.readout();
    for (auto& [name, values] : expected) {
      if (name == "a z") {
        values = expected.at("a master");
      } else if (name.starts_with("a ") && name != "a weights" && name != "a master") {
        values.assign(values.size(), 0);
      }
    }
    rig.optimizer.reset_state("a");
    CHECK(same_bits(rig.readout(), expected));
  }
}

TEST_CASE("Settings can change between steps", "[state]") {
  Random random(9);
  const Precision fp64{"fp64", Type::fp64};
  const Problem problem{{random_group(random, "adam", Adam{}, fp64, {9}),
                         random_group(random, "lion", Lion{}, fp64, {9}),
                         random_group(random, "lamb", Lamb{}, fp64, {9})}};
  Twin twin(problem);
  const auto set_rule = [&](const std::string& group, const Rule& rule) {
    twin.optimizer.set_rule(group, rule);
    twin.reference.group(group).rule = rule;
  };
  CHECK(twin.step_both(random_gradients(random, problem)));

  set_rule("adam", all_rules()[1]);
  set_rule("lion", Lion{.lr = 0.2, .beta1 = 0.5, .beta2 = 0.6, .weight_decay = 0.1});
  set_rule("lamb", Lamb{.lr = 0.3, .beta1 = 0.5, .beta2 = 0.6, .eps = 0.1, .weight_decay = 0.1});
  CHECK(twin.step_both(random_gradients(random, problem)));
  CHECK(twin.optimizer.rule("lamb").as<Lamb>().eps == 0.1);

  const GroupOptions options{.schedule = {.warmup_steps = 6}, .lower_bound = -0.25};
  twin.optimizer.set_group_options("lion", options);
  twin.optimizer.set_learning_rate("lion", 0.5);
  twin.reference.group("lion").options = options;
  twin.reference.group("lion").rule =
      Lion{.lr = 0.5, .beta1 = 0.5, .beta2 = 0.6, .weight_decay = 0.1};
  CHECK(twin.optimizer.scheduled_learning_rate("lion") == 0.25);
  CHECK(twin.optimizer.rule("lion").as<Lion>().lr == 0.5);
  CHECK(twin.optimizer.group_options("lion").lower_bound == -0.25);
  CHECK(twin.step_both(random_gradients(random, problem)));
}

TEST_CASE("Groups are copied in", "[state]") {
  Rig rig(two_ones());
  const Array late(Type::fp32, {1});
  rig.groups[0].add("late", late.view(), Array(Type::fp32, {1}).view());
  rig.groups.clear();
  rig.step(both);
  CHECK(near(rig.weights("a"), {0.9}));
  CHECK(late.read() == Values{1});
}

TEST_CASE("Groups added later join the step and leave the others' state alone", "[state]") {
  const Tuned tuned({.chunk_size = 16});
  const std::int64_t calls = GENERATE(1, 3);  // with 3, some arrive inside a window
  Random random(10);
  Problem problem{{}, {.clip_norm = 1, .accumulation = {.calls = calls}}};
  Twin twin(problem);
  for (GroupSpec& group : every_precision(random, {3, 40}).groups) {
    CAPTURE(calls, group.name);
    group.options.schedule.warmup_steps = 20;
    twin.optimizer.add_group(twin.add(group));
    twin.reference.add_group(group);
    problem.groups.push_back(group);
    REQUIRE(twin.compare());
    REQUIRE(twin.step_both(random_gradients(random, problem, 1, 0.2)));
  }
}

TEST_CASE("Groups added in a row, between refused ones, act as the constructor's", "[state]") {
  Random random(12);
  const Problem problem = every_kind(random, {3, 40}, {.accumulation = {.calls = 2}});
  Rig whole(problem);
  Rig grown(Problem{{problem.groups[0]}, problem.options});
  const Kokkos::View<float*> spare("spare", 4), other("other", 4);
  const std::string taken = problem.groups[0].tensors[0].name;
  for (const GroupSpec& group : std::span(problem.groups).subspan(1)) {
    const auto add = [&](const std::string& name, const AnyView& second) {
      grown.optimizer.add_group(
          Group("refused", Adam{}).add("spare", spare, {}).add(name, second, {}));
    };
    CHECK(refused([&] { add(taken, other); }, {taken, "repeated"}));
    CHECK(refused([&] { add("twin", spare); }, {"\"twin\"", "overlaps", "\"spare\""}));
    grown.optimizer.add_group(grown.add(group));
  }
  for (int call = 0; call < 2; ++call) {
    const Gradients gradients = random_gradients(random, problem);
    for (Rig* rig : {&whole, &grown}) rig->step(gradients);
  }
  CHECK(same_bits(grown.readout_with_report(), whole.readout_with_report()));
}

TEST_CASE("A tensor rebound at every step keeps its state", "[state]") {
  const bool at_once = GENERATE(false, true);
  Random random(11);
  const Problem problem = every_kind(random, {21}, {.clip_norm = 1});
  Rig fixed(problem);
  Rig moving(problem);
  for (std::size_t step = 0; step < 3; ++step) {
    std::vector<Binding> bindings;
    for (auto& [name, tensor] : moving.tensors) {
      const Model::Tensor former = tensor;
      tensor.weight = Array(former.weight.type(), former.weight.read(), step);
      tensor.gradient = Array(former.gradient.type(), Values(21), 2 * step);
      former.weight.write(Values(21, not_a_number));
      bindings.push_back({name, tensor.weight.view(), tensor.gradient.view()});
      if (!at_once) moving.optimizer.rebind(name, tensor.weight.view(), tensor.gradient.view());
    }
    if (at_once) moving.optimizer.rebind(bindings);
    const Gradients gradients = random_gradients(random, problem);
    fixed.step(gradients);
    moving.step(gradients);
  }
  CHECK(same_bits(moving.readout_with_report(), fixed.readout_with_report()));
}

TEST_CASE("Binding gives and takes away a gradient", "[state]") {
  const Array weight(Type::fp32, {1});
  const Array gradient(Type::fp32, {1});
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(),
                      {Group("group", Adam{.lr = 0.1}).add("w", weight.view(), {})});
  optimizer.zero_grad();
  optimizer.step();
  CHECK(weight.read() == Values{1});
  optimizer.rebind("w", {}, gradient.view());
  optimizer.step();
  CHECK(near(weight.read(), {0.9}));
  optimizer.rebind("w", {}, {});
  optimizer.step();
  optimizer.zero_grad();
  CHECK(near(weight.read(), {0.9}));
  CHECK(gradient.read() == Values{1});
}

TEST_CASE("Two tensors can swap their Views in one rebind", "[state]") {
  Rig rig(two_ones());
  rig.step({{"a", {1}}, {"b", {-1}}});
  Model::Tensor& a = rig.tensors.at("a");
  Model::Tensor& b = rig.tensors.at("b");
  std::swap(a, b);
  rig.optimizer.rebind(
      {{"a", a.weight.view(), a.gradient.view()}, {"b", b.weight.view(), b.gradient.view()}});
  rig.step({{"a", {1}}, {"b", {-1}}});
  CHECK(near(rig.weights("a"), {1}));
  CHECK(near(rig.first_moment("a"), {0.19}));
}

TEST_CASE("A step can run on another execution space instance", "[state]") {
  Rig rig(two_ones({.clip_norm = 10}));
  rig.step(both, {.execution = with_threads(2)});
  rig.step(both, {.execution = with_threads(3)});
  rig.step(both);
  CHECK(near(rig.weights("b"), {0.7}));
}

TEST_CASE("An optimizer can be moved", "[state]") {
  Rig rig(two_ones());
  rig.step(both);
  Optimizer moved(std::move(rig.optimizer));
  moved.step();
  rig.optimizer = std::move(moved);
  rig.step(both);
  CHECK(near(rig.weights("b"), {0.7}));
}

}  // namespace
}  // namespace fusestep::test
