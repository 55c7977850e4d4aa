// SPDX-License-Identifier: Apache-2.0
// version_3.h5 holds the runs below, each as an optimizer of its name. They are loaded with default
// settings and other weights, so whatever a reader no longer finds would change how they go on.

#include "checkpoint/fixtures.hpp"
#include "support/custom_rules.hpp"
#include "support/objectives.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

namespace fusestep::test {
namespace {

constexpr int saved_calls = 7;

void load_kept(Rig& rig, const std::string& name, const LoadOptions& options = files_settings) {
  load({{name, rig.optimizer}}, FUSESTEP_LOCATED(FUSESTEP_KEPT_FILES) + "/version_3.h5", options);
}

/// A run, and a rule that has only its fixed settings.
struct KeptRun {
  Problem problem;
  Rule plain_rule;
};

KeptRun kept_run(const std::string& name) {
  Random random(3);
  const auto run_of = [&](const Rule& rule, const Rule& plain_rule, const Precision& precision) {
    return KeptRun{
        {{random_matrices(random, "w", rule, precision, {{6, 5}, {2, 3, 3}})}, busy_options()},
        plain_rule};
  };
  const Precision fp64{"fp64", Type::fp64};
  if (name == "schedule_free")
    return run_of(ScheduleFree{0.1, 0.8, 0.7, 1e-2, 0.2, 3, 0.5, 1}, ScheduleFree{}, fp64);
  if (name == "lines") return run_of(adafactor(), adafactor(), fp64);
  if (name == "stochastic") {
    return run_of(Lion{.lr = 0x1p-10}, Lion{},
                  {"bf16", Type::bf16, false, Master::stochastic_rounding});
  }
  const bool kl = name == "kl_soap";
  KeptRun run = name == "muon" ? run_of(Muon{.lr = 0.1, .products = Products::full}, Muon{}, fp64)
                               : run_of(Soap{0.1, 0.8, 0.7, 1e-2, 0.2, 0.6, 2, 4, kl, false},
                                        Soap{.max_block_size = 4, .kl = kl}, fp64);
  run.problem.groups[0].tensors[1].options.matrices = Matrices::stack;
  return run;
}

Rule kept_search(const std::string& name, double tolerance) {
  if (name == "broyden") return Broyden{.tolerance = tolerance};
  return Lbfgs{.history_size = 3, .narrow_history = name == "narrow_lbfgs", .tolerance = tolerance};
}

}  // namespace

TEST_CASE("the rules in the kept file of version 3 go on as if they had not stopped") {
  std::vector<std::string> names{"schedule_free", "lines", "stochastic"};
  if (FUSESTEP_HAS_KOKKOS_KERNELS) names.emplace_back("muon");
  if (FUSESTEP_HAS_LAPACK) names.insert(names.end(), {"soap", "kl_soap"});
  for (const std::string& name : names) {
    CAPTURE(name);
    const auto [problem, plain_rule] = kept_run(name);
    Rig unbroken(problem);
    train(unbroken, problem, 0, saved_calls);
    Problem other = disguised(problem);
    other.groups[0].rule = plain_rule;
    Rig resumed(other);
    load_kept(resumed, name);
    for (Rig* rig : {&unbroken, &resumed}) train(*rig, problem, saved_calls, 20);
    CHECK(near(lasting_state(resumed), lasting_state(unbroken), 1e-6));
  }
}

TEST_CASE("the searches in the kept file of version 3 go on as if they had not stopped") {
  const std::string name = GENERATE("lbfgs", "narrow_lbfgs", "broyden");
  CAPTURE(name);
  const Objective objective = rosenbrock(6);
  Rig unbroken(objective.problem(kept_search(name, 0)));
  path_of(unbroken, objective, saved_calls);
  Rig resumed(objective.problem(kept_search(name, 1)));
  load_kept(resumed, name);
  CHECK(near(path_of(resumed, objective, 6), path_of(unbroken, objective, 6), 1e-6));
  CHECK(resumed.optimizer.report().evaluations == saved_calls + 6);
}

TEST_CASE("the kept file of version 3 tells which settings its program gave") {
  Problem problem = kept_run("schedule_free").problem;
  Rig same(problem);
  CHECK_NOTHROW(load_kept(same, "schedule_free", {}));
  problem.groups[0].options.upper_bound = 9;
  Rig changed(problem);
  CHECK(
      refused([&] { load_kept(changed, "schedule_free", {}); }, {"upper_bound", "keep_settings"}));
}

}  // namespace fusestep::test
