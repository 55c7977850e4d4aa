// SPDX-License-Identifier: Apache-2.0
#include "support/ranks.hpp"
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/grid.hpp"
#include "support/objectives.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

TEST_CASE("Every way to shard a search gives the path of one process", "[exchange]") {
  const Tuned tuned({.chunk_size = 16});
  const Rule rule = GENERATE(Rule(Lbfgs{.history_size = 3}), Rule(Broyden{}));
  const Objective objective = rule.name() == Lbfgs::rule_name ? obstacle(10) : rosenbrock(600);
  Rig alone(objective.problem(rule));
  const Values expected = path_of(alone, objective, 8);
  // One rank has the only shot, so that the sum over the ranks is exact.
  const Objective shot{[&](const Values& x) {
                         return world_rank() + 1 == world_size() ? objective.at(x)
                                                                 : Evaluated{0, Values(x.size())};
                       },
                       {}};
  for (const Reduction reduction : {Reduction::sum, Reduction::already_reduced}) {
    for (const Sharding& sharding : all_layouts(reduction)) {
      CAPTURE(describe(sharding));
      Rig rig(objective.problem(rule), sharding);
      CHECK(same_bits(path_of(rig, reduction == Reduction::sum ? shot : objective, 8), expected));
    }
  }
}

TEST_CASE("The ranks' losses are averaged, and one that fails makes all step back", "[exchange]") {
  const Objective plain = quadratic(3);
  int calls = 0;
  const Objective own{[&](const Values& x) {
                        Evaluated found = plain.at(x);
                        found.loss +=
                            ++calls == 3 && world_rank() == 0 ? not_a_number : 2.0 * world_rank();
                        return found;
                      },
                      plain.start};
  Rig rig(own.problem(Lbfgs{}), Sharding{});
  path_of(rig, own, 40);
  rig.optimizer.restore_best();
  CHECK(near(rig.weights("w.0"), {1 / 3.0, 2 / 3.0, 1}, 1e-6));
  CHECK(within({rig.optimizer.report().loss}, {world_size() - 1.0}, {1e-10}));

  if (world_size() == 1) return;
  Rig reduced(own.problem(Lbfgs{}), Sharding{.reduction = Reduction::already_reduced});
  CHECK(refused_on_all_ranks([&] { evaluate(reduced, own); }, {"whole loss", "sum"}));
}

TEST_CASE("All ranks start a new objective from the same point", "[exchange]") {
  const Tuned tuned({.chunk_size = 16});
  const Objective objective = rosenbrock(200);
  const bool edits = GENERATE(false, true);
  const auto path_after_change = [&](Rig& rig) {
    path_of(rig, objective, 4);
    Values weights = rig.weights("w.0");
    if (edits) weights.back() = 0.5;  // only one rank updates this weight
    rig.tensors.at("w.0").weight.write(weights);
    rig.optimizer.objective_changed();
    return path_of(rig, objective, 3);
  };
  Rig alone(objective.problem(Lbfgs{}));
  const Values expected = path_after_change(alone);
  for (const Sharding& sharding : all_layouts(Reduction::already_reduced)) {
    CAPTURE(describe(sharding));
    Rig rig(objective.problem(Lbfgs{}), sharding);
    CHECK(same_bits(path_after_change(rig), expected));
  }
}

TEST_CASE("An evaluation of L-BFGS takes one all-reduce of sums", "[exchange]") {
  const Objective objective = obstacle(10);
  Rig rig(objective.problem(Lbfgs{}), Sharding{.reduction = Reduction::already_reduced});
  path_of(rig, objective, 4);
  const Traffic traffic = traffic_of([&] { path_of(rig, objective, 10); });
  // The others are the few bytes with which ranks agree on any call.
  CHECK(std::ranges::count_if(traffic.all_reduces,
                              [](const auto& each) { return each.bytes > 64; }) == 10);
}

}  // namespace
}  // namespace fusestep::test
