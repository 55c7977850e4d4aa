// SPDX-License-Identifier: Apache-2.0
// What one rank does by itself reaches the others as an error.

#include "exchange/data_parallel.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <optional>

namespace fusestep::test {
namespace {

TEST_CASE("Weights or masks that differ between their ranks are refused at the first step",
          "[exchange]") {
  if (world_size() == 1) return;
  const bool is_last = world_rank() == world_size() - 1;
  const Array mask(Type::fp32, Values(100, 1));
  Problem problem = one_group(Sgd{.lr = 1}, {{"b", {0}}, {"w", Values(100)}});
  problem.groups[0].tensors[1].options.step_factor = mask.view();
  if (GENERATE(false, true)) problem.groups[0].tensors[1].options.piece = Piece{{100}};
  Rig rig(problem, Sharding{});
  rig.load({{"b", {1}}, {"w", Values(100, 1)}});
  const auto step = [&] { rig.optimizer.step(); };

  if (is_last) rig.tensors.at("w").weight.write(Values(100, 5));
  CHECK(refused_on_all_ranks(step, {"\"w\"", "weight differs"}));
  rig.tensors.at("w").weight.write(Values(100, 5));
  if (is_last) mask.write(Values(100));
  CHECK(refused_on_all_ranks(step, {"\"w\"", "step_factor differs"}));
  mask.write(Values(100, 1));
  step();
  CHECK(near(rig.weights("w"), Values(100, 4), 1e-6));

  const auto write = [&] {
    rig.write_state("w", State::first_moment, Values(100, is_last ? 1 : 2));
  };
  CHECK(refused_on_all_ranks(write, {"\"w\"", "differs"}));
}

TEST_CASE("All ranks hear of fifty skips in the same step", "[exchange]") {
  Rig rig(one_group(Sgd{}, {{"w", Values(9)}}, {.clip_norm = 1}), Sharding{});
  rig.load({{"w", Values(9, world_rank() == 0 ? not_a_number : 0)}});
  for (int step = 0; step < 50; ++step) rig.optimizer.step();
  Kokkos::fence();  // a device raises the alarm when it gets there
  CHECK(refused_on_all_ranks([&] { rig.optimizer.step(); }, {"\"w\"", "50 steps"}));
}

TEST_CASE("A changing loss scale reaches the sums that were reduced already", "[exchange]") {
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", Values(9)}}, {.accumulation = {.calls = 3}}),
          Sharding{.reduce_each_call = GENERATE(false, true)});
  for (const double scale : {1, 4, 2}) {
    rig.step({{"w", Values(9, scale)}}, {.loss_scale = Array(Type::fp32, {scale}).view()});
  }
  CHECK(near(rig.weights("w"), Values(9, -3), 1e-6));
}

TEST_CASE("A rank that destroys its optimizer early does not leave the others waiting",
          "[exchange]") {
  if (world_size() == 1) return;
  const int last = world_size() - 1;
  std::optional<Rig> rig(std::in_place, one_group(Sgd{}, {{"w", Values(9)}}), Sharding{});
  rig->step({{"w", Values(9)}});
  if (world_rank() == last) rig.reset();
  for (int call = 0; call < 2 && rig; ++call) {
    CHECK(refused([&] { rig->optimizer.step(); }, {"rank " + std::to_string(last), "has left"}));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace fusestep::test
