// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"
#include "support/grid.hpp"
#include "support/objectives.hpp"
#include "support/ranks.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

// These run on four ranks.

namespace fusestep::test {
namespace {

TEST_CASE_METHOD(Shared,
                 "a search that is saved at any evaluation goes on to the bit on another grid") {
  const Rule rule = GENERATE(Rule(Lbfgs{.history_size = 2}), Rule(Lbfgs{.narrow_history = true}),
                             Rule(Broyden{}));
  const Objective objective = rosenbrock(Grid::size);
  problem = with_fields(objective.problem(rule));
  if (rule.name() == Lbfgs::rule_name) problem.groups[0].options.upper_bound = 0.9;
  Rig whole(problem);
  const std::vector<std::array<int, 3>> grids{{2, 1, 2}, {1, 4, 1}, {1, 1, 2}};
  for (std::size_t k = 0; k < 12; ++k) {
    const Grid grid(grids[k % grids.size()], world_rank());
    Rig rig(grid.mine(problem), Sharding{});
    if (k > 0) load(rig.optimizer, path);
    auto [loss, gradient] = objective.at(whole.weights("w.0"));
    if (k == 6) gradient[7] = loss = not_a_number;
    whole.step({{"w.0", gradient}}, {.loss = loss});
    rig.step({{"w.0", grid.mine(gradient)}}, {.loss = loss});
    REQUIRE(same_bits(rig.weights("w.0"), grid.mine(whole.weights("w.0"))));
    CHECK(rig.optimizer.report().loss == whole.optimizer.report().loss);
    save(rig.optimizer, path);
  }
  CHECK(whole.optimizer.report().iterations > 5);
}

TEST_CASE_METHOD(Shared, "Broyden's matrix and an open window's loss move to other ranks") {
  const Objective objective = rosenbrock(800);
  problem = objective.problem(Broyden{});
  problem.options.accumulation.calls = 2;
  Rig live(problem, Sharding{});
  path_of(live, objective, 11);
  save(live.optimizer, path);
  const Values expected = path_of(live, objective, 7);
  on_first(2, [&](MPI_Comm comm) {
    Rig resumed(problem, Sharding{.comm = comm});
    load(resumed.optimizer, path);
    CHECK(same_bits(path_of(resumed, objective, 7), expected));
  });
}

TEST_CASE_METHOD(Shared, "a search starts again from weights that are loaded alone") {
  const Objective objective = rosenbrock(2);
  Rig fresh(objective.problem(Lbfgs{}), Sharding{});
  Rig used(objective.problem(Lbfgs{}), Sharding{});
  export_weights(fresh.optimizer, path);
  path_of(used, objective, 5);
  load(used.optimizer, path, {.restore = Restore::weights});
  CHECK(same_bits(path_of(used, objective, 5), path_of(fresh, objective, 5)));

  save(used.optimizer, path);
  Rig longer(objective.problem(Lbfgs{.history_size = 11}), Sharding{});
  CHECK(refused_on_all_ranks([&] { load(longer.optimizer, path); }, {"history_size", "11"}));

  problem = objective.problem(Lbfgs{});
  problem.groups[0].options.upper_bound = 0.25;
  Rig bounded(problem, Sharding{});
  load(bounded.optimizer, path, {.keep_settings = true});
  path_of(bounded, objective, 60);
  CHECK(near(bounded.weights("w.0"), {0.25, 0.0625}));
}

}  // namespace
}  // namespace fusestep::test
