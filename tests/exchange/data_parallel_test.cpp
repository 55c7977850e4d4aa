// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "support/custom_rules.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

/// So small that tensors straddle ranks and take several messages.
detail::Tuning tiny() { return {.chunk_size = 4, .bucket = 12}; }

const Options scaled_and_clipped{.clip_norm = 1, .loss_scaling = LossScaling{.initial = 4}};

/// Returns a third of the groups, a different third at each `turn`. This keeps tests short, as
/// messages are slow when ranks share cores.
Problem third_of(const Problem& problem, std::size_t turn) {
  Problem third{{}, problem.options};
  for (std::size_t index = turn % 3; index < problem.groups.size(); index += 3) {
    third.groups.push_back(problem.groups[index]);
  }
  return third;
}

TEST_CASE("Averages, tensor norms and a program's own rule are sharded to the bit", "[exchange]") {
  const Tuned tuned(tiny());
  Random random(61);
  Problem problem = third_of(every_precision(random, {23}, scaled_and_clipped), 1);
  problem.groups.push_back(
      random_group(random, "own", ademamix({.lr = 0.1}, 0.9, 5), all_precisions()[8], {30}));
  for (GroupSpec& group : problem.groups) group.options.average = Average{.decay = 0.5};
  const int ranks_per_node = world_size() == 4 ? 2 : 0;
  Rig sharded(problem,
              Sharding{.reduction = Reduction::already_reduced, .ranks_per_node = ranks_per_node});
  Rig alone(problem);
  for (const double size : {1.0, infinity, 1.0}) {
    const Gradients gradients = random_gradients(random, problem, size, 0.2);
    for (Rig* rig : {&sharded, &alone}) rig->step(gradients, {.tensor_norms = true});
    CHECK(same_bits(sharded.readout_with_report(), alone.readout_with_report()));
  }

  for (Rig* rig : {&sharded, &alone}) rig->optimizer.swap_averages();
  for (const auto& [name, tensor] : alone.tensors)
    CHECK(same_bits(sharded.weights(name), alone.weights(name)));
  CHECK(refused_on_all_ranks([&] { sharded.optimizer.step(); }, {"swapped in"}));
  for (Rig* rig : {&sharded, &alone}) rig->optimizer.swap_averages();
  CHECK(same_bits(sharded.readout(), alone.readout()));
  if (world_size() == 1) return;
  CHECK(refused_on_all_ranks([&] { sharded.optimizer.step({.tensor_norms = world_rank() == 0}); },
                             {"tensor_norms"}));
}

TEST_CASE("The norms of a sharded step are those of the reduced gradient", "[exchange]") {
  Rig rig(one_group(Sgd{.lr = 0.5}, {{"w", {6, 8}}}), Sharding{.reduction = Reduction::sum});
  rig.step(world_rank() == world_size() - 1 ? Gradients{{"w", {3, 4}}} : Gradients{},
           {.tensor_norms = true});
  CHECK(rig.readout_with_report().at("w norms") == Values{5, 10, 2.5, 0});
}

TEST_CASE("With already reduced gradients, sharding gives the bits of no sharding", "[exchange]") {
  const Tuned tuned(tiny());
  Options options = scaled_and_clipped;
  options.accumulation.calls = GENERATE(1, 2);
  Random random(1);
  const Problem all = every_precision(random, {2, 0, 41}, options);
  std::size_t turn = world_size() + options.accumulation.calls;
  for (const Sharding& sharding : all_layouts(Reduction::already_reduced)) {
    CAPTURE(describe(sharding), options.accumulation.calls);
    const Problem problem = third_of(all, turn++);
    Rig alone(problem);
    Rig sharded(problem, sharding);
    for (int call = 0; call < 4; ++call) {
      const Gradients gradients = random_gradients(random, problem, 4, 0.2);
      alone.step(gradients);
      sharded.step(gradients);
    }
    CHECK(same_bits(sharded.readout_with_report(), alone.readout_with_report()));
  }
}

TEST_CASE("Every layout matches one process on the whole batch, and repeats to the bit",
          "[exchange]") {
  const Tuned tuned(tiny());
  Random random(2);
  const Problem all = every_precision(random, {37}, scaled_and_clipped);
  std::size_t turn = world_size();
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    const Problem problem = third_of(all, turn++);
    Twin twin(problem, sharding);
    Rig again(problem, sharding);
    for (const auto& [size, absence] : {std::pair{4.0, 0.0}, std::pair{0.1, 0.4}}) {
      const RankGradients gradients =
          random_rank_gradients(random, problem, size, absence, open_window(twin));
      REQUIRE(step_on_all_ranks(twin, gradients, Reduction::mean));
      again.step(gradients[world_rank()]);
    }
    CHECK(same_bits(again.readout_with_report(), twin.readout_with_report()));
  }
}

TEST_CASE("Random sharded runs with windows, overflows and split steps follow the reference",
          "[exchange]") {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const Tuned tuned({.chunk_size = 8, .gpu_walk_team = seed % 5 == 0 ? 1 : 0, .bucket = 20});
    Random random(100 * world_size() + seed);
    const Reduction reduction = random.chance(0.5) ? Reduction::mean : Reduction::sum;
    const Sharding sharding = all_layouts(reduction)[random.below(all_layouts().size())];
    const bool measures = seed % 4 != 0;
    Options options = measures ? scaled_and_clipped : Options{};
    options.accumulation = {.calls = 1 + static_cast<std::int64_t>(seed % 3),
                            .mean = random.chance(0.5)};
    const Problem problem = random_problem(random, 90, options);
    Twin twin(problem, sharding);
    for (int step = 0; step < 6; ++step) {
      RankGradients gradients =
          random_rank_gradients(random, problem, 1, 0.3, open_window(twin, reduction));
      for (auto& [name, values] : gradients[random.below(gradients.size())]) {
        if (measures && !values.empty() && random.chance(0.03)) values.back() = not_a_number;
      }
      Call call{.gradient_multiplier = random.uniform(0.5, 2),
                .last_in_window = random.chance(0.3)};
      if (measures && call.last_in_window) {
        call.veto = random.chance(0.2);
        if (random.chance(0.5)) call.gradient_norm = random.uniform(0, 9);
      }
      CAPTURE(seed, step, describe(sharding));
      REQUIRE(step_on_all_ranks(twin, gradients, reduction, call));
    }
    twin.optimizer.close_window();
    twin.reference.close_window();
    REQUIRE(twin.compare());
  }
}

TEST_CASE("The default block and bucket sizes follow the reference", "[exchange]") {
  Random random(3);
  // Among so many sums over ranks some nearly cancel, and a small eps would magnify their rounding.
  const Lamb rule{.lr = 0.1, .eps = 1e-2};
  const Problem problem{{random_group(random, "w", rule, {"", Type::fp32}, {30000, 9})}};
  Twin twin(problem, Sharding{});
  CHECK(step_on_all_ranks(twin, random_rank_gradients(random, problem), Reduction::mean));
}

TEST_CASE("Sharded narrow moments are the bits of no sharding, also with zero_grad", "[exchange]") {
  const Tuned tuned({.chunk_size = 272});
  Random random(4);
  const Problem problem = with_moments(every_coded_kind(random, scaled_and_clipped),
                                       GENERATE(Moments::int8, Moments::bfloat16));
  Rig alone(problem);
  Rig sharded(problem, Sharding{.reduction = Reduction::already_reduced});
  for (int step = 0; step < 2; ++step) {
    const Gradients gradients = random_gradients(random, problem);
    alone.step(gradients);
    sharded.step(gradients, {.zero_grad = step == 1});
  }
  CHECK(same_bits(sharded.readout_with_report(), alone.readout_with_report()));
  CHECK(sharded.gradients_are({{"coded0.0", Values(4096)}}));
}

#if FUSESTEP_HAS_KOKKOS_KERNELS
TEST_CASE("Sharded Muon follows the reference, and each matrix has one owner", "[exchange]") {
  const Tuned tuned(tiny());
  Random random(5);
  const std::vector<Shape> shapes{{9, 4}, {3, 8}, {4, 9}, {2, 3, 2}, {7, 2}};
  const Problem problem{
      {random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[8], shapes),
       random_group(random, "adam", all_rules()[1], all_precisions()[0], {21})},
      scaled_and_clipped};
  const int ranks_per_node = GENERATE(0, world_size() == 4 ? 2 : 1);
  CAPTURE(ranks_per_node);
  Twin twin(problem, Sharding{.ranks_per_node = ranks_per_node});
  for (int step = 0; step < 2; ++step) {
    REQUIRE(step_on_all_ranks(twin, random_rank_gradients(random, problem), Reduction::mean));
  }

  const auto kernels = watch([&] { twin.optimizer.step(); }).kernels;
  int matrices = static_cast<int>(std::ranges::count(kernels, "FuseStep::Muon::coefficients"));
  CHECK((matrices > 0 || world_size() > 5));
  MPI_Allreduce(MPI_IN_PLACE, &matrices, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  CHECK(matrices == std::ssize(shapes));
}

TEST_CASE("Matrices that are added one by one go to different owners", "[exchange]") {
  Random random(6);
  Rig rig(Problem{}, Sharding{});
  for (int k = 0; k < world_size(); ++k) {
    rig.optimizer.add_group(
        rig.add(random_matrices(random, std::to_string(k), Muon{}, all_precisions()[0], {{3, 2}})));
  }
  const auto kernels = watch([&] { rig.optimizer.step(); }).kernels;
  CHECK(std::ranges::count(kernels, "FuseStep::Muon::coefficients") == 1);
}
#endif

TEST_CASE("Sharded gradients are unscaled before they are clipped", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  Rig rig(one_group(Adam{.lr = 0.1}, {{"w", {1, 1}}},
                    {.clip_norm = 1, .loss_scaling = LossScaling{.initial = 1024}}),
          Sharding{});
  rig.step({{"w", {3072, 4096}}});
  CHECK(near({rig.optimizer.report().gradient_norm}, {5}));
  CHECK(near(rig.first_moment("w"), {0.06, 0.08}));
}

TEST_CASE("Trust ratios come from whole tensors, however they are cut", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  const bool of_master = GENERATE(true, false);
  Rig rig(one_group(Lamb{.lr = 0.1, .norm_of_master = of_master},
                    {{"a", {3, 4}}, {"b", {1}}, {"narrow", {3, 4}, Type::bf16}}),
          Sharding{});
  rig.write_state("narrow", State::master, {3.003, 4.004});
  rig.step({{"a", {1, 1}}, {"b", {1}}, {"narrow", {1, 1}}});
  CHECK(near(rig.weights("a"), {2.646447, 3.646447}));
  CHECK(near(rig.weights("b"), {0.9}));
  CHECK(near({rig.optimizer.report().trust_ratios.at(2).weight_norm}, {of_master ? 5.005 : 5}));
}

TEST_CASE("Shards and groups may be empty", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    Rig rig({{{"none", Lamb{}}, {"few", Adam{.lr = 0.1}, {{"w", {1, 1, 1}}}}}}, sharding);
    rig.step({{"w", {1, 1, 1}}});
    CHECK(near(rig.weights("w"), {0.9, 0.9, 0.9}));

    Rig nothing(Problem{{}, {.clip_norm = 1}}, sharding);
    nothing.step({});
    CHECK(nothing.optimizer.report().applied);
  }
}

TEST_CASE("Messages of at most 7 elements carry shards of 20, 2 and 0", "[exchange]") {
  const Tuned tuned({.chunk_size = 20, .bucket = 7});
  Random random(4);
  const Problem problem{{random_group(random, "w", Adam{.lr = 0.1}, {"", Type::fp32}, {22})}};
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    Twin twin(problem, sharding);
    CHECK(step_on_all_ranks(twin, random_rank_gradients(random, problem), Reduction::mean));
  }
}

TEST_CASE("Sums of 16-bit gradients over ranks and windows are in fp32", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  const std::int64_t calls = GENERATE(1, 2);
  const Problem problem =
      one_group(Lion{.beta2 = 0}, {{"large", {1, 1}, Type::fp16}, {"fine", {1, 1}, Type::bf16}},
                {.skip_non_finite = true, .accumulation = {.calls = calls}});
  for (const Sharding& sharding : all_layouts(Reduction::sum)) {
    CAPTURE(describe(sharding), calls);
    Rig rig(problem, sharding);
    for (std::int64_t call = 0; call < calls; ++call) {
      const double fine = world_rank() == 0 && call == 0 ? 1024 : 1;
      rig.step({{"large", {60000, 60000}}, {"fine", {fine, fine}}});
    }
    const auto terms = static_cast<double>(calls * world_size());
    CHECK(rig.first_moment("large") == Values(2, 60000 * terms));
    CHECK(rig.first_moment("fine") == Values(2, 1023 + terms));
  }
}

TEST_CASE("Trouble on the last rank alone makes all skip and lower the scale", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  const bool last = world_rank() == world_size() - 1;
  const bool clip_before = GENERATE(false, true);
  for (Sharding sharding : all_layouts()) {
    CAPTURE(describe(sharding), clip_before);
    sharding.clip_before_reduction = clip_before;
    Rig rig(one_group(Adam{}, {{"a", {1}}, {"b", {1, 1, 1}}}, scaled_and_clipped), sharding);
    const Readout before = rig.readout();
    rig.step({{"a", {1}}, {"b", {last ? not_a_number : 1, 1, 1}}});
    CHECK(rig.optimizer.report().non_finite_tensor.value_or("none") == "b");
    rig.step({{"a", {1}}, {"b", {1, 1, 1}}}, {.overflow = device_flag(last ? 1 : 0)});
    CHECK(rig.optimizer.report().skips == 2);
    CHECK(rig.optimizer.report().loss_scale == 1);
    CHECK(same_bits(rig.readout(), before));
  }
}

TEST_CASE("Clipping before the reduction acts on each rank's own gradient", "[exchange]") {
  const Tuned tuned(tiny());
  const Reduction reduction = GENERATE(Reduction::mean, Reduction::sum);
  const std::int64_t calls = GENERATE(1, 2);
  constexpr double scale = 4;
  constexpr double threshold = 3;
  const Problem problem = one_group(Lion{.beta2 = 0}, {{"a", Values(9)}, {"b", {0}, Type::bf16}},
                                    {.clip_norm = threshold,
                                     .loss_scaling = LossScaling{.initial = scale},
                                     .accumulation = {.calls = calls}});
  // Rank r has the norm 5 * 8^r, so the first rank's is below the threshold.
  const auto of_rank = [](int rank, double factor) {
    const double unit = factor * static_cast<double>(1 << 3 * rank);
    return Gradients{{"a", Values(9, unit)}, {"b", {4 * unit}}};
  };
  // A caller who asks for the sum has already divided by the number of ranks.
  const double undivide = reduction == Reduction::sum ? world_size() : 1;
  RankGradients clipped(world_size());
  for (int rank = 0; rank < world_size(); ++rank) {
    const double norm = 5 * of_rank(rank, 1).at("a")[0];
    clipped[rank] =
        of_rank(rank, std::min(1.0, scale * threshold / (undivide * norm + 1e-6)) / scale);
  }
  const Gradients expected = reduced(clipped, reduction);

  for (Sharding sharding : all_layouts(reduction)) {
    CAPTURE(describe(sharding), reduction, calls);
    sharding.clip_before_reduction = true;
    Rig rig(problem, sharding);
    for (std::int64_t call = 0; call < calls; ++call) {
      rig.step(of_rank(world_rank(), 1 / static_cast<double>(calls)));
    }
    CHECK(near(rig.first_moment("a"), expected.at("a")));
    CHECK(near(rig.first_moment("b"), expected.at("b")));
  }
}

TEST_CASE("A gradient on only some ranks counts as zero on the others", "[exchange]") {
  const Tuned tuned({.chunk_size = 1});
  Rig rig(one_group(Adam{.lr = 0.1}, {{"some", {1, 1, 1}}, {"none", {1}}}), Sharding{});
  if (world_rank() == world_size() - 1) {
    rig.load({{"some", {1, 1, 1}}});
  } else {
    rig.optimizer.rebind({{.tensor = "some"}, {.tensor = "none"}});
  }
  rig.optimizer.step();
  CHECK(near(rig.first_moment("some"), Values(3, 0.1 / world_size())));
  CHECK(rig.optimizer.step_count("some") == 1);
  CHECK(rig.optimizer.step_count("none") == 0);
}

TEST_CASE("Weights start from rank 0's, unless asked otherwise", "[exchange]") {
  const Tuned tuned(tiny());
  const bool broadcast = GENERATE(true, false);
  std::size_t turn = 0;
  const auto problem_of = [&](int rank) {
    Random random(rank);
    return third_of(every_precision(random, {30}), turn);
  };
  for (Sharding sharding : all_layouts()) {
    ++turn;
    CAPTURE(describe(sharding), broadcast);
    sharding.broadcast_weights = broadcast;
    const Rig rig(problem_of(world_rank()), sharding);
    Verdict verdict;
    for (const GroupSpec& group : problem_of(broadcast ? 0 : world_rank()).groups) {
      const TensorSpec& tensor = group.tensors[0];
      verdict.require(same_bits(rig.weights(tensor.name), tensor.weights), tensor.name);
      if (!broadcast) continue;
      verdict.require(same_bits(rig.state(tensor.name, State::master), tensor.weights), "master");
    }
    CHECK(verdict);
  }
}

TEST_CASE("A sharded optimizer is managed as an unsharded one is", "[exchange]") {
  const Tuned tuned(tiny());
  const std::int64_t calls = GENERATE(1, 2);  // with 2, the changes fall inside windows
  const auto managed = [&](const std::function<Rig(const Problem&)>& build) {
    Random random(5);
    Options options = scaled_and_clipped;
    options.accumulation.calls = calls;
    Problem problem = every_precision(random, {19}, options);
    Rig rig = build(problem);
    rig.optimizer.set_loss_scale(2);
    rig.step(random_gradients(random, problem));

    problem.groups.push_back(random_group(random, "late", Lamb{}, all_precisions()[2], {100, 3}));
    rig.optimizer.add_group(rig.add(problem.groups.back()));
    rig.optimizer.set_learning_rate("late", 0.25);
    rig.optimizer.set_clip_norm(2);
    rig.step(random_gradients(random, problem));
    rig.step(random_gradients(random, problem));

    for (const char* name : {"fp32.0", "fp64.0", "bf16_master.0"}) {
      rig.tensors.at(name).weight.write(random.values(19));
    }
    rig.optimizer.refresh_master("bf16_master.0");
    rig.optimizer.reset_state("fp16_master.0");
    rig.optimizer.set_step_count("fp64.0", 50);
    rig.write_state("bf16_remainder.0", State::master, random.values(19));
    rig.write_state("late.0", State::first_moment, random.values(100));
    Model::Tensor& moved = rig.tensors.at("late.0");
    moved.weight = Array(Type::fp16, moved.weight.read(), 3);
    moved.gradient = Array(Type::fp16, Values(100), 1);
    rig.optimizer.rebind("late.0", moved.weight.view(), moved.gradient.view());
    rig.step(random_gradients(random, problem));
    return rig.readout_with_report();
  };
  const Readout expected = managed([](const Problem& problem) { return Rig(problem); });
  const std::vector<Sharding> layouts = all_layouts(Reduction::already_reduced);
  for (const Sharding& sharding : {layouts.front(), layouts.back()}) {
    CAPTURE(describe(sharding), calls);
    CHECK(same_bits(managed([&](const Problem& problem) { return Rig(problem, sharding); }),
                    expected));
  }
}

}  // namespace
}  // namespace fusestep::test
