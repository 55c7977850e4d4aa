// SPDX-License-Identifier: Apache-2.0
#include "state/changes.hpp"
#include "step/engine.hpp"
#include "support/graphs.hpp"
#include "support/rig.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

namespace fusestep::test {
namespace {

TEST_CASE("One recorded step replays across setters, windows and skips", "[step][graph]") {
  const Options all_stages{.clip_norm = 1,
                           .loss_scaling = LossScaling{.initial = 8, .interval = 2},
                           .accumulation = {.calls = 3, .mean = true}};
  Random random(20);
  const Problem problem =
      every_kind(random, {20}, GENERATE_COPY(Options{}, Options{.clip_norm = 1}, all_stages));
  Graphs graphs({.chunk_size = 16});
  Rig stepped(problem);
  Rig replayed(problem);
  stepped.optimizer.step();
  replayed.optimizer.step();
  const Replay replay = graphs.capture([&] { replayed.optimizer.step(); });

  for (int call = 0; call < 10; ++call) {
    change_things(stepped, problem, call);
    change_things(replayed, problem, call);
    stepped.optimizer.step();
    replay();
    CHECK(replayed.optimizer.report().outcome == stepped.optimizer.report().outcome);
  }
  CHECK(stepped.optimizer.report().skips == (problem.options.clip_norm ? 1 : 0));
  CHECK(same_bits(replayed.readout_with_report(), stepped.readout_with_report()));
}

TEST_CASE("A graph from before add_group moves nothing, and its replay is reported",
          "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {0}}}));
  rig.step({{"w", {1}}});
  const Replay old = graphs.capture([&] { rig.optimizer.step({.zero_grad = true}); });
  Random random(1);
  rig.optimizer.add_group(rig.add(random_group(random, "late", Sgd{}, all_precisions()[0], {3})));
  CHECK(rig.optimizer.report().steps == 1);
  old();
  CHECK(refused([&] { static_cast<void>(rig.optimizer.report()); }, {"graph", "capture it again"}));
  CHECK(rig.weights("w") == Values{-1});
  graphs.capture([&] { rig.optimizer.step(); })();
  CHECK(rig.optimizer.report().steps == 2);
  CHECK(rig.weights("w") == Values{-2});
}

TEST_CASE("A replayed step takes strides only if there were any at its capture", "[step][graph]") {
  Graphs graphs;
  const Array strided(Type::fp32, {1, 2}, 0, {2}, Spacing::one_component);
  Rig dense(one_group(Sgd{.lr = 1}, {{"w", {0, 0}}}));
  Rig mixed(
      one_group(Sgd{.lr = 1},
                {{"w", {0, 0}}, {.name = "u", .weights = {0, 0}, .spacing = Spacing::reversed}}));
  for (Rig* rig : {&dense, &mixed}) rig->step({{"w", {0, 0}}});
  const Replay of_dense = graphs.capture([&] { dense.optimizer.step(); });
  const Replay of_mixed = graphs.capture([&] { mixed.optimizer.step(); });
  CHECK(refused([&] { dense.optimizer.rebind("w", {}, strided.view()); }, {"graph", "dense"}));
  mixed.optimizer.rebind("w", {}, strided.view());
  of_dense();
  of_mixed();
  CHECK(dense.weights("w") == Values{0, 0});
  CHECK(mixed.weights("w") == Values{-1, -2});
}

TEST_CASE("A replayed step reads the caller's present scale and flag", "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Adam{.beta1 = 0}, {{"w", {1}}}));
  const Array scale(Type::fp32, {2});
  const Array flag(Type::fp32, {1});
  const StepOptions options{.loss_scale = scale.view(), .overflow = flag.view()};
  rig.step({{"w", {8}}}, options);
  const Replay replay = graphs.capture([&] { rig.optimizer.step(options); });
  replay();
  CHECK(rig.optimizer.report().skips == 2);
  scale.write({4});
  flag.write({0});
  replay();
  CHECK(rig.first_moment("w") == Values{2});
}

TEST_CASE("A replayed step reads a bound rate, and moves nothing by a bad one", "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {0}}}));
  const Array rate(GENERATE(Type::fp32, Type::fp64), {0});
  rig.step({{"w", {1}}});
  const Replay replay = graphs.capture([&] {
    bind_learning_rate(rig.optimizer.impl_engine().state, "group", rate.view());
    rig.optimizer.step();
  });
  for (const double value : {0.5, not_a_number, -1.0, infinity, 0.25}) {
    rate.write({value});
    replay();
  }
  CHECK(rig.weights("w") == Values{-1.75});
  CHECK(rig.optimizer.step_count("w") == 3);
  bind_learning_rate(rig.optimizer.impl_engine().state, "group", {});
  rig.optimizer.step();
  CHECK(rig.weights("w") == Values{-2.75});
}

TEST_CASE("A graph that rebinds keeps its gradient, and other steps theirs", "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {0}}}));
  const Array of_graph(Type::fp32, {1});
  const Array other(Type::fp32, {100});
  const auto step_with_gradient = [&](const Array& gradient) {
    rig.optimizer.rebind("w", {}, gradient.view());
    rig.optimizer.step();
  };
  step_with_gradient(of_graph);
  const Replay replay = graphs.capture([&] { step_with_gradient(of_graph); });
  for (int round = 0; round < 2; ++round) {
    step_with_gradient(other);
    replay();
  }
  CHECK(rig.weights("w") == Values{-203});
}

TEST_CASE("What a graph cannot hold is refused, and the capture goes on", "[step][graph]") {
  Graphs graphs;
  const Problem problem = one_group(Sgd{.lr = 1}, {{"w", {0}}});
  Rig rig(problem);
  const Model unused(problem);
  const Array copy(Type::fp32, {0});
  rig.step({{"w", {1}}});
  Optimizer& optimizer = rig.optimizer;
  const Replay replay = graphs.capture([&] {
    const std::vector<std::function<void()>> calls{
        [&] { static_cast<void>(optimizer.report()); },
        [&] { optimizer.read_state("w", State::first_moment, copy.view()); },
        [&] { optimizer.write_state("w", State::master, copy.view()); },
        [&] { optimizer.add_group(Group("later", Adam{})); },
        [&] { const Optimizer other(Kokkos::DefaultExecutionSpace(), unused.groups); }};
    for (const auto& call : calls) CHECK(refused(call, {"graph", "before or after"}));
    optimizer.step();
  });
  CHECK(rig.weights("w") == Values{-1});
  replay();
  CHECK(rig.weights("w") == Values{-2});
}

#if FUSESTEP_HAS_KOKKOS_KERNELS
TEST_CASE("Muon is refused in a graph if it accumulates", "[step][graph]") {
  Graphs graphs;
  Rig rig(one_group(Muon{}, {{.name = "w", .weights = {1}, .shape = {1, 1}}},
                    {.accumulation = {.calls = 2}}));
  const Replay replay = graphs.capture(
      [&] { CHECK(refused([&] { rig.optimizer.step(); }, {"graph", "Muon", "accumulation"})); });
  replay();
  CHECK(rig.optimizer.report().window_calls == 0);
}

TEST_CASE("A replayed step of Muon is an ordinary one, and SYCL refuses it", "[step][graph]") {
  if (!detail::backend::has_device) SKIP("the host's stand-in does not see Kokkos Kernels");
  Graphs graphs;
  Random random(26);
  const Problem problem{
      {random_matrices(random, "m", Muon{.lr = 0.1}, {"fp32", Type::fp32}, {{5, 9}})}};
  Rig stepped(problem);
  Rig replayed(problem);
  stepped.optimizer.step();
  replayed.optimizer.step();
  const auto step = [&] { replayed.optimizer.step(); };
  if (detail::backend::kind == detail::backend::Kind::sycl) {
    graphs.capture([&] { CHECK(refused(step, {"graph", "Muon", "SYCL"})); })();
    CHECK(same_bits(replayed.readout(), stepped.readout()));
    return;
  }
  const Replay replay = graphs.capture(step);
  const Gradients gradients = random_gradients(random, problem);
  stepped.step(gradients);
  replayed.load(gradients);
  replay();
  CHECK(same_bits(replayed.readout(), stepped.readout()));
}
#endif

}  // namespace
}  // namespace fusestep::test
