// SPDX-License-Identifier: Apache-2.0
#include "support/graphs.hpp"
#include "support/rig.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

namespace fusestep::test {
namespace {

// What a GPU needs of a step, shown on any machine.

using Labels = std::vector<std::string>;

/// Every stage of a step switched on.
const Options every_stage{.clip_norm = 1,
                          .loss_scaling = LossScaling{.initial = 8, .interval = 2},
                          .accumulation = {.calls = 3, .mean = true}};

struct Launch {
  std::string label;
  std::vector<std::byte> arguments;
  std::function<void()> replay;
};

/// Records the kernels of `action`, as a graph would, for optimizers built with `tuning()`.
class Recorder {
 public:
  detail::Tuning tuning() {
    return observed({.chunk_size = 16}, [this](std::string_view label,
                                               std::span<const std::byte> bytes,
                                               std::function<void()> replay) {
      launches_.push_back({std::string(label), {bytes.begin(), bytes.end()}, std::move(replay)});
      return true;
    });
  }

  std::vector<Launch> record(const std::function<void()>& action) {
    launches_.clear();
    action();
    return std::exchange(launches_, {});
  }

 private:
  std::vector<Launch> launches_;
};

TEST_CASE("Launches do not grow with the number of tensors or groups", "[device]") {
  const Options options = GENERATE(Options{}, every_stage);
  const auto kernels_of = [&](std::size_t groups, std::size_t tensors) {
    Random random(17);
    Problem problem{{}, options};
    for (std::size_t index = 0; index < 3 * groups; ++index) {
      const Rule& rule = all_rules()[2 + index % 3];
      problem.groups.push_back(random_group(random, std::to_string(index), rule,
                                            all_precisions()[index % 3],
                                            std::vector<std::size_t>(tensors, 5)));
    }
    Rig rig(problem);
    return watch([&] { rig.optimizer.step(); }).kernels;
  };
  const Labels few = kernels_of(1, 1);
  CHECK(!few.empty());
  CHECK(kernels_of(1, 300) == few);
  CHECK(kernels_of(20, 2) == few);
}

TEST_CASE("A steady step allocates nothing, copies nothing and does not wait", "[device]") {
  Random random(18);
  const Problem problem = every_kind(random, {40}, GENERATE(Options{}, every_stage));
  Rig rig(problem);
  rig.optimizer.step();
  const Array scale(Type::fp32, {2});
  const StepOptions callers{.gradient_multiplier = 2,
                            .loss_scale = problem.options.loss_scaling ? AnyView() : scale.view(),
                            .overflow = device_flag(0)};
  const Activity activity = watch([&] {
    for (int call = 0; call < 4; ++call) rig.optimizer.step();
    rig.optimizer.step(callers);
    rig.optimizer.measure({.last_in_window = true});
    rig.optimizer.apply();
    rig.optimizer.zero_grad();
    if (problem.options.loss_scaling) rig.optimizer.copy_loss_scale(scale.view());
  });
  CHECK(activity.allocations.empty());
  CHECK(activity.copies.empty());
  CHECK(activity.fences.empty());
  CHECK(std::ranges::all_of(
      activity.kernels, [](const std::string& label) { return label.starts_with("FuseStep::"); }));

  // This control shows that the callbacks would have seen a wait.
  CHECK(!watch([&] { CHECK(rig.optimizer.report().steps > 0); }).fences.empty());
}

TEST_CASE("Setters that run at every step allocate nothing and do not wait", "[device]") {
  Rig rig(one_group(Adam{}, {{"a", {1}}, {"b", {1}}}, every_stage));
  const Array weight(Type::fp32, {1});
  const Array gradient(Type::fp32, {1});
  const auto set = [&] {
    rig.optimizer.set_learning_rate("group", 0.5);
    rig.optimizer.set_clip_norm(2);
    rig.optimizer.set_has_gradient("a", false);
    rig.optimizer.set_next_step({.gradient_multiplier = 2});
    rig.optimizer.rebind("b", weight.view(), gradient.view());
    rig.optimizer.step();
  };
  set();
  const Activity activity = watch(set);
  CHECK(activity.allocations.empty());
  CHECK(activity.fences.empty());
}

TEST_CASE("Successive steps launch the same kernels with the same arguments", "[device]") {
  Recorder recorder;
  const Tuned tuned(recorder.tuning());
  Random random(19);
  const Problem problem = every_kind(random, {20}, GENERATE(Options{}, every_stage));
  Rig rig(problem);
  rig.optimizer.set_steps(1);  // a new run's first steps also look at the size of its gradients
  std::vector<Launch> first;
  const Activity activity = watch([&] { first = recorder.record([&] { rig.optimizer.step(); }); });
  REQUIRE(first.size() == activity.kernels.size());

  for (int call = 0; call < 9; ++call) {
    change_things(rig, problem, call);
    const std::vector<Launch> launches = recorder.record([&] { rig.optimizer.step(); });
    REQUIRE(launches.size() == first.size());
    Labels changed;
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (launches[i].label != first[i].label || launches[i].arguments != first[i].arguments) {
        changed.push_back(launches[i].label);
      }
    }
    CHECK(changed.empty());
  }
  // Larger arguments would travel through constant memory, and the launch would wait.
  CHECK(std::ranges::all_of(first, [](const Launch& each) { return each.arguments.size() < 400; }));
}

TEST_CASE("Rebinding many tensors at every step neither waits nor mixes the steps up", "[device]") {
  constexpr int tensors = 150;
  constexpr int steps = 20;
  Problem problem = one_group(Sgd{.lr = 1}, {});
  for (int k = 0; k < tensors; ++k) problem.groups[0].tensors.push_back({std::to_string(k), {0}});
  Rig rig(problem);
  std::vector<std::vector<Binding>> bindings(steps);
  for (int step = 0; step < steps; ++step) {
    const Array gradient(Type::fp32, {static_cast<double>(1 << step)});
    for (const auto& entry : rig.tensors) {
      bindings[step].push_back({.tensor = entry.first, .gradient = gradient.view()});
    }
  }
  const Activity activity = watch([&] {
    for (const std::vector<Binding>& of_step : bindings) {
      rig.optimizer.rebind(of_step);
      rig.optimizer.step();
    }
  });
  CHECK(activity.allocations.empty());
  CHECK(activity.copies.empty());
  CHECK(activity.fences.empty());
  for (const auto& entry : rig.tensors) CHECK(rig.weights(entry.first) == Values{1 - (1 << steps)});
}

TEST_CASE("Memory is the state plus at most 1% and 512 bytes a tensor", "[device]") {
  const auto [rule, precision, accumulation, bytes_a_weight] =
      GENERATE(table<Rule, Precision, Accumulation, double>({
          {Adam{}, {"adam", Type::fp32}, {}, 8},
          {Adam{.amsgrad = true}, {"amsgrad", Type::fp64}, {}, 24},
          {Lion{}, {"lion", Type::fp32}, {}, 4},
          {Lamb{}, {"lamb", Type::fp32}, {}, 8},
          {Adam{}, {"master", Type::fp16}, {}, 12},
          {Adam{}, {"remainder", Type::bf16, false, Master::remainder}, {}, 10},
          {Lamb{}, {"stochastic", Type::bf16, true, Master::stochastic_rounding}, {}, 8},
          {Lion{}, {"window", Type::bf16}, {.calls = 2}, 12},
          {Lion{}, {"narrow_window", Type::bf16}, {.calls = 2, .in_gradient_type = true}, 10},
      }));
  const auto [count, size] = GENERATE(table<std::size_t, std::size_t>({{2, 50000}, {300, 1}}));
  CAPTURE(precision.name, count);
  Random random(21);
  const Problem problem{
      {random_group(random, "w", rule, precision, std::vector<std::size_t>(count, size))},
      {.clip_norm = 1, .loss_scaling = LossScaling{}, .accumulation = accumulation}};
  const Model model(problem);
  const std::size_t allocations_before = library_allocations().size();
  const Activity activity = watch([&] {
    Optimizer optimizer(Kokkos::DefaultExecutionSpace(), model.groups, problem.options);
    optimizer.step();
    optimizer.step();
  });
  const double state = bytes_a_weight * static_cast<double>(count * size);
  CHECK(activity.peak_bytes >= state);
  CHECK(activity.peak_bytes <= 1.01 * state + 512.0 * static_cast<double>(count));
  // So nothing escapes the count, and nothing is left behind.
  CHECK(std::ranges::all_of(activity.allocations, [](const std::string& label) {
    return label.starts_with("FuseStep::") || label.starts_with("Kokkos::");
  }));
  CHECK(library_allocations().size() == allocations_before);
}

// ctest runs this alone and expects AddressSanitizer to stop it.
TEST_CASE("A planted host access to device memory is caught", "[.planted]") {
  if (!device_memory_is_poisoned()) SKIP("needs AddressSanitizer and a CPU build");
  Rig rig(one_group(Adam{}, {{"w", Values(100, 1)}}));
  rig.optimizer.step();
  REQUIRE(!library_allocations().empty());
  const volatile char* const device_data = library_allocations().begin()->first;
  FAIL("the host read " << static_cast<int>(*device_data) << " from device memory unnoticed");
}

}  // namespace
}  // namespace fusestep::test
