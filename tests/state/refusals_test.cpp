// SPDX-License-Identifier: Apache-2.0
#include "support/rig.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <utility>

namespace fusestep::test {
namespace {

using Device = Kokkos::DefaultExecutionSpace;
using Vector = Kokkos::View<float*>;
using LeftMatrix = Kokkos::View<float**, Kokkos::LayoutLeft>;
using RightMatrix = Kokkos::View<float**, Kokkos::LayoutRight>;
using Words = std::vector<std::string>;

AnyView zeros(std::size_t count, Type type = Type::fp32) {
  return Array(type, Values(count)).view();
}

AnyView unreachable(const AnyView& view) {
  detail::ViewRecord record = view.impl_record();
  record.host_reaches = record.device_reaches = false;
  record.space = "FarAway";
  return AnyView(record);
}

/// An optimizer in mid-run, which a refused call must leave as it was.
class Running {
 public:
  Verdict refuses(const std::function<void(Optimizer&)>& action, const Words& words) {
    Verdict verdict = refused([&] { action(rig_.optimizer); }, words);
    rig_.step(gradients_);
    undisturbed_.step(gradients_);
    verdict.require(same_bits(rig_.readout_with_report(), undisturbed_.readout_with_report()),
                    "afterwards");
    return verdict;
  }

  /// Checks that both the constructor and add_group refuse `group`.
  Verdict refuses(const Group& group, const Words& words) {
    Verdict verdict = refuses([&](Optimizer& optimizer) { optimizer.add_group(group); }, words);
    verdict.require(refused([&] { Optimizer(Device(), {rig_.groups[0], group}); }, words),
                    "at construction");
    return verdict;
  }

  Verdict refuses(const AnyView& weight, const AnyView& gradient, Words words = {}) {
    words.emplace_back("culprit");
    return refuses(Group("new", Adam{}).add("fine", zeros(2), {}).add("culprit", weight, gradient),
                   words);
  }

  const Model::Tensor& tensor(const std::string& name) const { return rig_.tensors.at(name); }

 private:
  static Rig stepped_once(const Problem& problem, const Gradients& gradients) {
    Rig rig(problem);
    rig.step(gradients);
    return rig;
  }

  Problem problem_{{{"layers", Adam{.lr = 0.1}, {{"first", {1, 2, 3}}, {"second", {4, 5, 6}}}}},
                   {.clip_norm = 1, .loss_scaling = LossScaling{.initial = 2}}};
  Gradients gradients_{{"first", {1, 2, 3}}, {"second", {-1, 0, 2}}};
  Rig rig_ = stepped_once(problem_, gradients_);
  Rig undisturbed_ = stepped_once(problem_, gradients_);
};

TEST_CASE_METHOD(Running, "Views that do not fit are refused by name", "[state]") {
  CHECK(refuses(zeros(31), zeros(47), {"31", "47"}));
  CHECK(refuses(RightMatrix("w", 2, 3), RightMatrix("g", 3, 2)));
  CHECK(refuses(RightMatrix("w", 2, 3), zeros(6)));

  const Vector buffer("buffer", 16);
  const Kokkos::View<float*, Kokkos::LayoutStride> repeated(buffer.data(),
                                                            Kokkos::LayoutStride(4, 0));
  CHECK(refuses(repeated, zeros(4), {"weight repeats an element", "strides (0)"}));
  CHECK(refuses(zeros(4), repeated, {"gradient repeats an element"}));
  const Kokkos::View<float**, Kokkos::LayoutStride> sliding(buffer.data(),
                                                            Kokkos::LayoutStride(2, 2, 3, 1));
  CHECK(refuses(sliding, RightMatrix("g", 2, 3), {"repeats an element"}));

  CHECK(refuses(unreachable(zeros(3)), zeros(3), {"FarAway"}));
  CHECK(refuses(zeros(3), unreachable(zeros(3)), {"FarAway"}));
  CHECK(refuses(AnyView(), zeros(3)));
  CHECK(refuses(Kokkos::View<const float*>(buffer), zeros(16)));
  CHECK(refuses(Vector(static_cast<float*>(nullptr), 3), zeros(3)));
}

TEST_CASE_METHOD(Running, "Element types that do not fit are refused by name", "[state]") {
  CHECK(refuses(zeros(3), zeros(3, Type::fp64)));
  CHECK(refuses(zeros(3), zeros(3, Type::bf16)));
  CHECK(refuses(zeros(3, Type::fp64), zeros(3)));
  CHECK(refuses(zeros(3, Type::fp16), zeros(3, Type::bf16)));
  CHECK(refuses(device_flag(0), device_flag(0)));
  for (const Master master : {Master::remainder, Master::stochastic_rounding}) {
    CHECK(refuses(Group("new", Adam{}, {.master = master}).add("culprit", zeros(3, Type::fp16), {}),
                  {"culprit"}));
  }
}

TEST_CASE_METHOD(Running, "Overlapping weights are refused, naming both", "[state]") {
  const Vector buffer("buffer", 16);
  const auto pair_of = [&](std::size_t start, std::size_t count) {
    return Group("new", Adam{})
        .add("outer", Vector(buffer.data() + 4, 8), {})
        .add("between", zeros(3), {})
        .add("inner", Vector(buffer.data() + start, count), {});
  };
  CHECK(refuses(pair_of(4, 8), {"outer", "inner"}));
  CHECK(refuses(pair_of(11, 5), {"outer", "inner"}));
  CHECK(refuses(pair_of(0, 5), {"outer", "inner"}));
  CHECK(refuses(pair_of(6, 1), {"outer", "inner"}));
  CHECK(refuses(tensor("second").weight.view(), zeros(3), {"second"}));
  CHECK_NOTHROW(Optimizer(Device(), {pair_of(12, 4)}));
  CHECK_NOTHROW(Optimizer(Device(), {pair_of(6, 0)}));
}

TEST_CASE_METHOD(Running, "Repeated names are refused", "[state]") {
  CHECK(refuses(Group("new", Lion{}).add("second", zeros(3), {}), {"second"}));
  CHECK(refuses(Group("new", Lion{}).add("twice", zeros(1), {}).add("twice", zeros(1), {}),
                {"twice"}));
  CHECK(refuses(Group("layers", Lion{}), {"layers"}));
}

TEST_CASE_METHOD(Running, "Settings of rules out of range are refused by name", "[state]") {
  const double bad = GENERATE(-0.5, infinity, not_a_number);
  const std::vector<std::pair<Rule, std::string>> rules{
      {Adam{.lr = bad}, "lr"},       {Adam{.beta1 = bad}, "beta1"},
      {Adam{.beta2 = bad}, "beta2"}, {Adam{.beta2 = 1}, "beta2"},
      {Adam{.eps = bad}, "eps"},     {Adam{.weight_decay = bad}, "weight_decay"},
      {Lion{.lr = bad}, "lr"},       {Lion{.beta1 = bad}, "beta1"},
      {Lion{.beta2 = bad}, "beta2"}, {Lion{.weight_decay = bad}, "weight_decay"},
      {Lamb{.lr = bad}, "lr"},       {Lamb{.beta1 = 1}, "beta1"},
      {Lamb{.beta2 = bad}, "beta2"}, {Lamb{.weight_decay = bad}, "weight_decay"},
      {Lamb{.eps = bad}, "eps"}};
  for (const auto& entry : rules) {
    CHECK(refuses(Group("culprit", entry.first), {"culprit", entry.second}));
    if (entry.first.name() != Adam::rule_name) continue;
    CHECK(refuses([&](Optimizer& o) { o.set_rule("layers", entry.first); }, {entry.second}));
  }
  CHECK(refuses([&](Optimizer& o) { o.set_learning_rate("layers", bad); }, {"lr"}));
}

TEST_CASE_METHOD(Running, "Schedules and bounds out of range are refused by name", "[state]") {
  const auto decaying = [](double final_factor, double power) {
    return GroupOptions{.schedule = {Decay::polynomial, 0, 9, final_factor, power}};
  };
  const std::vector<std::pair<GroupOptions, std::string>> cases{
      {{.schedule = {.warmup_steps = -1}}, "warmup_steps"},
      {{.schedule = {.decay = Decay::cosine}}, "total_steps"},
      {{.schedule = {.decay = Decay::linear, .warmup_steps = 5, .total_steps = 5}}, "total_steps"},
      {decaying(1.5, 1), "final_factor"},
      {decaying(not_a_number, 1), "final_factor"},
      {decaying(0, 0), "power"},
      {decaying(0, not_a_number), "power"},
      {{.lower_bound = 2, .upper_bound = 1}, "_bound"},
      {{.lower_bound = not_a_number}, "lower_bound"},
      {{.upper_bound = not_a_number}, "upper_bound"}};
  for (const auto& entry : cases) {
    CHECK(refuses(Group("culprit", Adam{}, entry.first), {"culprit", entry.second}));
    CHECK(
        refuses([&](Optimizer& o) { o.set_group_options("layers", entry.first); }, {entry.second}));
  }
}

TEST_CASE("Options out of range are refused by name", "[state]") {
  const auto scaled = [](const LossScaling& scaling) { return Options{.loss_scaling = scaling}; };
  const std::vector<std::pair<Options, std::string>> cases{
      {{.clip_norm = 0}, "clip_norm"},
      {{.clip_norm = -1}, "clip_norm"},
      {{.clip_norm = not_a_number}, "clip_norm"},
      {{.accumulation = {.calls = 0}}, "calls"},
      {scaled({.initial = 0}), "initial"},
      {scaled({.initial = infinity}), "initial"},
      {scaled({.initial = not_a_number}), "initial"},
      {scaled({.growth = 0.5}), "growth"},
      {scaled({.growth = not_a_number}), "growth"},
      {scaled({.backoff = 0}), "backoff"},
      {scaled({.backoff = 2}), "backoff"},
      {scaled({.interval = 0}), "interval"},
      {scaled({.hysteresis = 0}), "hysteresis"},
      {scaled({.floor = -1}), "floor"},
      {scaled({.floor = not_a_number}), "floor"}};
  for (const auto& entry : cases) {
    CHECK(refused([&] { Optimizer(Device(), {}, entry.first); }, {entry.second}));
  }
}

TEST_CASE_METHOD(Running, "What is fixed, or out of range, cannot be set", "[state]") {
  CHECK(refuses([](Optimizer& o) { o.set_rule("layers", Lion{}); }, {"lion", "adam"}));
  CHECK(refuses([](Optimizer& o) { o.set_rule("layers", Adam{.amsgrad = true}); }, {"amsgrad"}));
  CHECK(refuses([](Optimizer& o) { o.set_group_options("layers", {.master = Master::none}); },
                {"master"}));
  CHECK(refuses([](Optimizer& o) { o.set_clip_norm(0); }, {"clip_norm"}));
  CHECK(refuses([](Optimizer& o) { o.set_loss_scale(not_a_number); }, {"scale"}));
  CHECK(refuses([](Optimizer& o) { o.set_steps(-17); }, {"-17"}));
  CHECK(refuses([](Optimizer& o) { o.set_step_count("first", -17); }, {"-17"}));
  CHECK(refused([] { (void)Rule(Adam{}).as<Lamb>(); }, {"adam", "lamb"}));

  Optimizer plain(Device(), {});
  CHECK(refused([&] { plain.set_clip_norm(1); }, {"clip_norm"}));
  CHECK(refused([&] { plain.set_loss_scale(2); }, {"loss_scaling"}));
}

TEST_CASE_METHOD(Running, "Unknown names are refused", "[state]") {
  const std::vector<std::function<void(Optimizer&)>> calls{
      [](Optimizer& o) { o.set_has_gradient("nobody", false); },
      [](Optimizer& o) { o.rebind("nobody", {}, {}); },
      [](Optimizer& o) { (void)o.rule("nobody"); },
      [](Optimizer& o) { o.set_rule("nobody", Adam{}); },
      [](Optimizer& o) { (void)o.group_options("nobody"); },
      [](Optimizer& o) { o.set_group_options("nobody", {}); },
      [](Optimizer& o) { (void)o.scheduled_learning_rate("nobody"); },
      [](Optimizer& o) { o.set_learning_rate("nobody", 1); },
      [](Optimizer& o) { o.read_state("nobody", State::master, zeros(3)); },
      [](Optimizer& o) { o.write_state("nobody", State::master, zeros(3)); },
      [](Optimizer& o) { (void)o.step_count("nobody"); },
      [](Optimizer& o) { o.set_step_count("nobody", 1); },
      [](Optimizer& o) { o.reset_state("nobody"); },
      [](Optimizer& o) { o.refresh_master("nobody"); }};
  for (const auto& call : calls) CHECK(refuses(call, {"nobody"}));
}

TEST_CASE_METHOD(Running, "Bad Views for rebinding or for state are refused", "[state]") {
  for (const AnyView& bad :
       {zeros(4), zeros(3, Type::fp64), AnyView(RightMatrix("matrix", 3, 1))}) {
    CHECK(refuses([&](Optimizer& o) { o.rebind("second", bad, zeros(3)); }, {"second"}));
    CHECK(refuses([&](Optimizer& o) { o.rebind("second", zeros(3), bad); }, {"second"}));
    // The good binding ahead of it must not take effect either.
    CHECK(refuses([&](Optimizer& o) { o.rebind({{"first", zeros(3), {}}, {"second", {}, bad}}); },
                  {"second"}));
    CHECK(refuses([&](Optimizer& o) { o.read_state("second", State::master, bad); }, {"second"}));
    CHECK(refuses([&](Optimizer& o) { o.write_state("second", State::master, bad); }, {"second"}));
  }
  CHECK(refuses([&](Optimizer& o) { o.rebind("second", unreachable(zeros(3)), {}); }, {"FarAway"}));
  CHECK(refuses([&](Optimizer& o) { o.rebind("second", tensor("first").weight.view(), {}); },
                {"first", "second"}));
  CHECK(refuses([](Optimizer& o) { o.read_state("first", State::max_second_moment, zeros(3)); },
                {"first"}));
  const Kokkos::View<const float*> constant = Vector("constant", 3);
  CHECK(refuses([&](Optimizer& o) { o.read_state("first", State::master, constant); }, {"first"}));

  Optimizer unbound(Device(), {Group("group", Adam{}).add("matrix", RightMatrix("w", 2, 3), {})});
  CHECK(refused([&] { unbound.set_has_gradient("matrix", true); }, {"matrix"}));
  CHECK(refused([&] { unbound.rebind("matrix", LeftMatrix("w", 3, 2), {}); }, {"shape"}));
}

TEST_CASE_METHOD(Running, "Bad options of a step are refused", "[state]") {
  const std::vector<std::pair<StepOptions, std::string>> cases{
      {{.gradient_multiplier = not_a_number}, "gradient_multiplier"},
      {{.gradient_multiplier = infinity}, "gradient_multiplier"},
      {{.loss_scale = zeros(1)}, "loss_scaling"},  // the optimizer has a scale of its own
      {{.loss_scale = zeros(2)}, "loss_scale"},
      {{.loss_scale = device_flag(1)}, "loss_scale"},
      {{.loss_scale = unreachable(zeros(1))}, "loss_scale"},
      {{.overflow = zeros(0)}, "overflow"},
      {{.overflow = zeros(1, Type::bf16)}, "overflow"},
      {{.overflow = unreachable(zeros(1))}, "overflow"}};
  for (const auto& entry : cases) {
    CHECK(refuses([&](Optimizer& o) { o.step(entry.first); }, {entry.second}));
    CHECK(refuses([&](Optimizer& o) { o.measure(entry.first); }, {entry.second}));
  }
  CHECK(refuses([](Optimizer& o) { o.set_next_step({.gradient_multiplier = infinity}); },
                {"gradient_multiplier"}));
  CHECK(refuses([](Optimizer& o) { o.copy_loss_scale(zeros(2)); }, {"scale"}));
  CHECK(refuses([](Optimizer& o) { o.apply(); }, {"measure"}));
}

TEST_CASE("Only apply and reads may follow measure", "[state]") {
  Rig rig(one_group(Adam{.lr = 0.1}, {{"w", {1}}}, {.clip_norm = 5}));
  Optimizer& optimizer = rig.optimizer;
  rig.load({{"w", {1}}});
  optimizer.measure();
  CHECK(refused([&] { optimizer.step(); }, {"apply"}));
  CHECK(refused([&] { optimizer.measure(); }, {"apply"}));
  CHECK(refused([&] { optimizer.zero_grad(); }, {"apply"}));
  CHECK(refused([&] { optimizer.rebind("w", {}, {}); }, {"apply"}));
  CHECK(refused([&] { optimizer.set_has_gradient("w", false); }, {"apply"}));
  CHECK(refused([&] { optimizer.add_group(Group("new", Lion{})); }, {"apply"}));
  CHECK(refused([&] { optimizer.apply({.gradient_norm = -1}); }, {"gradient_norm"}));
  optimizer.apply();
  CHECK(near(rig.weights("w"), {0.9}));
}

}  // namespace
}  // namespace fusestep::test
