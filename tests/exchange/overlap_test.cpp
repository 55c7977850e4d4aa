// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fusestep/fusestep.hpp>

#include <chrono>
#include <filesystem>
#include <thread>

namespace fusestep::test {
namespace {

std::vector<std::string> shuffled_names(const Model& model, Random& random) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : model.tensors) {
    names.insert(names.begin() + static_cast<std::ptrdiff_t>(random.below(names.size() + 1)), name);
  }
  return names;
}

/// Forms the gradients one by one, as a backward pass does. Until then each holds NaN, to show a
/// reduction that starts too soon. Some are not reported at all.
void backward(Rig& rig, const Gradients& gradients, Random& order) {
  for (auto& [name, tensor] : rig.tensors) {
    tensor.gradient.write(Values(tensor.gradient.size(), not_a_number));
  }
  const bool omits_some = order.chance(0.3);
  for (const std::string& name : shuffled_names(rig, order)) {
    Model::Tensor& tensor = rig.tensors.at(name);
    tensor.has_gradient = gradients.contains(name);
    if (tensor.has_gradient) tensor.gradient.write(gradients.at(name));
    rig.optimizer.set_has_gradient(name, tensor.has_gradient);
    if (!omits_some || order.chance(0.8)) rig.optimizer.gradients_ready({name});
  }
}

/// Reads each weight as soon as it is promised, as a forward pass does.
Verdict forward(Rig& rig, const Rig& expected, Random& order) {
  Verdict verdict;
  for (const std::string& name : shuffled_names(rig, order)) {
    rig.optimizer.wait_for_weights({name});
    verdict.require(same_bits(rig.weights(name), expected.weights(name)), name);
  }
  return verdict;
}

Sharding with_overlap(Sharding sharding) {
  sharding.overlap = true;
  return sharding;
}

TEST_CASE("Overlap gives the same bits, whatever order the ranks report in", "[overlap]") {
  const Unpoisoned unpoisoned;
  const std::vector<Sharding> layouts = all_layouts();
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    const Tuned tuned(
        {.chunk_size = 8, .bucket = 30, .node_of_rank = [](int rank) { return rank / 2; }});
    Random random(100 * world_size() + seed);
    Random order(1000 * seed + world_rank());
    Sharding sharding = layouts[seed % 2 == 0 ? seed / 2 % 2 : random.below(layouts.size())];
    sharding.reduce_each_call = random.chance(0.4);
    sharding.clip_before_reduction = !sharding.reduce_each_call && random.chance(0.15);
    Problem problem =
        random_problem(random, 90,
                       {.clip_norm = 1,
                        .loss_scaling = LossScaling{.initial = 4},
                        .accumulation = {.calls = 1 + static_cast<std::int64_t>(seed % 3),
                                         .in_gradient_type = random.chance(0.3)}});
#if FUSESTEP_HAS_KOKKOS_KERNELS
    problem.groups.push_back(
        random_matrices(random, "muon", Muon{}, all_precisions()[0], {{9, 4}, {3, 8}}));
#endif
    Rig plain(problem, sharding);
    Rig overlapping(problem, with_overlap(sharding));
    for (int call = 0; call < 6; ++call) {
      CAPTURE(seed, call, describe(sharding));
      RankGradients gradients = random_rank_gradients(random, problem, 1, 0.2);
      for (auto& [name, values] : gradients[random.below(gradients.size())]) {
        if (!values.empty() && random.chance(0.02)) values.back() = infinity;
      }
      const StepOptions options{.last_in_window = random.chance(0.2)};
      plain.step(gradients[world_rank()], options);
      backward(overlapping, gradients[world_rank()], order);
      overlapping.optimizer.step(options);
      REQUIRE(forward(overlapping, plain, order));
    }
    CAPTURE(seed, describe(sharding));
    REQUIRE(same_bits(overlapping.readout_with_report(), plain.readout_with_report()));
  }
}

TEST_CASE("Whatever happens between the reports and the step, the bits are the same", "[overlap]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 4, .bucket = 20});
  const std::int64_t calls = GENERATE(1, 2);
  const bool each_call = GENERATE(false, true);
  const bool is_last = world_rank() == world_size() - 1;
  const std::vector<std::function<void(Rig&)>> interruptions{
      [&](Rig& rig) {  // one rank changes a gradient, and says so
        if (!is_last) return;
        rig.tensors.at("w.2").gradient.write(Values(50, 3));
        rig.optimizer.gradients_ready({"w.2"});
      },
      [&](Rig& rig) { rig.optimizer.set_has_gradient("w.2", !is_last); },
      [&](Rig& rig) {
        Model::Tensor& tensor = rig.tensors.at("w.2");
        tensor.gradient = Array(Type::bf16, Values(50, 2));
        rig.optimizer.rebind("w.2", tensor.weight.view(), tensor.gradient.view());
      },
      [](Rig& rig) { rig.optimizer.zero_grad(); },
      [](Rig& rig) { rig.optimizer.close_window(); },
      [](Rig& rig) { rig.write_state("w.0", State::master, rig.first_moment("w.0")); },
      [](Rig& rig) {
        Random random(1);
        rig.optimizer.add_group(
            rig.add(random_group(random, "late", Lamb{}, all_precisions()[0], {30})));
      },
#if FUSESTEP_HAS_HDF5
      [](Rig& rig) {
        const std::string path = "overlap_on_" + std::to_string(world_size()) + "_ranks.h5";
        save(rig.optimizer, path);
        if (rig.optimizer.report().window_calls == 0) load(rig.optimizer, path);
        MPI_Barrier(MPI_COMM_WORLD);
        if (world_rank() == 0) std::filesystem::remove(path);
      },
#endif
      [](Rig& rig) { rig.optimizer.set_next_step({.last_in_window = true}); },
      [&](Rig& rig) {
        const double multiplier = is_last ? infinity : 1;
        if (rig.optimizer.report().window_calls == calls - 1) {
          CHECK(refused([&] { rig.optimizer.step({.gradient_multiplier = multiplier}); },
                        {"gradient_multiplier"}));
        }
      }};

  for (std::size_t index = 0; index < interruptions.size(); ++index) {
    const auto run = [&](bool overlap, int interrupted) {
      Random random(2);
      Random order(world_rank());
      const Problem problem{{random_group(random, "w", Adam{}, {"", Type::bf16}, {40, 9, 50})},
                            {.clip_norm = 1, .accumulation = {.calls = calls}}};
      Rig rig(problem, Sharding{.overlap = overlap, .reduce_each_call = each_call});
      for (int call = 0; call < 4; ++call) {
        rig.optimizer.wait_for_weights();
        backward(rig, random_rank_gradients(random, problem)[world_rank()], order);
        if (call == interrupted) interruptions[index](rig);
        rig.optimizer.step();
      }
      rig.optimizer.wait_for_weights();
      return rig.readout_with_report();
    };
    for (int call = 0; call <= calls; ++call) {
      CAPTURE(index, calls, each_call, call);
      const Readout expected = run(false, call);
      REQUIRE(same_bits(run(true, call), expected));
    }
  }
}

/// Waits for `condition` without calling the library or MPI. The deadline is so long that only a
/// stalled transfer reaches it.
bool comes_true(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return condition();
}

TEST_CASE("Gradients and weights travel while the caller does something else", "[overlap]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Unpoisoned unpoisoned;
  const std::int64_t calls = GENERATE(1, 2);
  const std::int64_t shard =
      16 * detail::default_tuning().chunk_size;  // too long to be sent eagerly
  const Values ones(shard * world_size(), 1);
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", ones}}, {.accumulation = {.calls = calls}}),
          Sharding{.overlap = true});
  rig.load({{"w", ones}});
  for (std::int64_t call = 1; call < calls; ++call) rig.optimizer.step();

  const std::int64_t one_way = shard * (world_size() - 1) * 4;
  const auto has_received = [](std::int64_t bytes) {
    return total_bytes(traffic_so_far().receives) == bytes && live_requests() == 0;
  };
  traffic_of([&] {
    rig.optimizer.gradients_ready({"w"});
    CHECK(comes_true([&] { return has_received(one_way); }));
    rig.optimizer.step();
    CHECK(comes_true([&] { return has_received(2 * one_way); }));
  });
  rig.optimizer.wait_for_weights();
  CHECK(same_bits(rig.weights("w"), Values(ones.size(), static_cast<double>(1 - calls))));
}

TEST_CASE("Buckets come to start in the order in which they are reported", "[overlap]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Unpoisoned unpoisoned;
  const Tuned tuned({.chunk_size = 1, .bucket = 84});
  const Values ones(84, 1);
  Rig rig(one_group(Sgd{}, {{"a", ones}, {"b", ones}}), Sharding{.overlap = true});
  rig.optimizer.gradients_ready({"a", "b"});
  rig.optimizer.step();
  rig.optimizer.wait_for_weights();
  traffic_of([&] {
    rig.optimizer.gradients_ready({"a"});
    CHECK(comes_true([] { return traffic_so_far().waits == 1; }));
  });
  rig.optimizer.step();
}

TEST_CASE("An optimizer may end while its transfers are under way", "[overlap]") {
  const Unpoisoned unpoisoned;
  const Model model(one_group(Sgd{.lr = 1}, {{"w", Values(100'000, 1)}}));
  {
    Rig rig(model, {}, Sharding{.overlap = true});
    rig.step({{"w", Values(100'000, 1)}});
  }
  CHECK(same_bits(model.tensors.at("w").weight.read(), Values(100'000, 0)));
  CHECK(live_requests() == 0);
}

TEST_CASE("Overlap refuses an MPI without threads, and unknown names", "[overlap]") {
  const Problem problem = one_group(Sgd{}, {{"w", {1}}});
  if (world_rank() == 0) deny_threads_once();
  CHECK(refused_on_all_ranks([&] { const Rig rig(problem, Sharding{.overlap = true}); },
                             {"MPI_THREAD_MULTIPLE"}));
  Rig alone(problem);
  alone.optimizer.gradients_ready({"w"});
  alone.optimizer.wait_for_weights({"w"});
  CHECK(refused([&] { alone.optimizer.gradients_ready({"v"}); }, {"no tensor"}));
  CHECK(refused([&] { alone.optimizer.wait_for_weights({"v"}); }, {"no tensor"}));
}

}  // namespace
}  // namespace fusestep::test
