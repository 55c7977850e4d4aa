// SPDX-License-Identifier: Apache-2.0
#include "support/objectives.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace fusestep::test {
namespace {

Rule any_search() {
  return GENERATE(Rule(Lbfgs{}), Rule(Lbfgs{.narrow_history = true}), Rule(Broyden{}));
}

Verdict is_at_ones(const Rig& rig, double distance = 1e-5) {
  const Values x = rig.weights("w.0");
  return within(x, Values(x.size(), 1), Values(x.size(), distance));
}

TEST_CASE("L-BFGS finds the published optima of problems with bounds", "[search]") {
  const bool is_narrow = GENERATE(false, true);
  for (const auto& [objective, optimum] :
       {std::pair(torsion(22), -0.45608771), {obstacle(32), 1.748270031}}) {
    Rig rig(objective.problem(Lbfgs{.narrow_history = is_narrow}));
    path_of(rig, objective, 200);
    const Report report = rig.optimizer.report();
    CHECK(report.stop_reason == StopReason::converged);
    CHECK(within({report.loss}, {optimum}, {5e-9}));
    CHECK(report.loss == objective.at(rig.weights("w.0")).loss);
  }
}

TEST_CASE("A search converges, reports it, and then does nothing", "[search]") {
  const Objective objective = rosenbrock(2);
  Rig rig(objective.problem(any_search()));
  path_of(rig, objective, 70);
  const Report report = rig.optimizer.report();
  const auto [loss, g] = objective.at(rig.weights("w.0"));
  CHECK((report.finished && report.stop_reason == StopReason::converged));
  CHECK(is_at_ones(rig));
  CHECK(report.loss == loss);
  CHECK(near({report.projected_gradient_norm}, {std::hypot(g[0], g[1])}, 1e-6));
  CHECK((report.iterations > 10 && report.iterations < report.evaluations));
  const Values best = rig.weights("w.0");
  rig.step({{"w.0", {5, 5}}}, {.loss = -1});
  CHECK(rig.weights("w.0") == best);
  CHECK(rig.optimizer.report().evaluations == report.evaluations);
}

TEST_CASE("In fp32 a search ends by itself near the minimum", "[search]") {
  Objective objective = rosenbrock(4);
  objective.at = [exact = objective.at](const Values& x) {
    const Evaluated found = exact(x);
    return Evaluated{round_to(Type::fp32, 1000 + found.loss), found.gradient};
  };
  Rig rig(objective.problem(any_search(), Type::fp32));
  path_of(rig, objective, 300);
  CHECK(rig.optimizer.report().finished);
  CHECK(is_at_ones(rig, 1e-3));
}

TEST_CASE("Powers of two on the loss and the weights change no bit of the path", "[search]") {
  const Rule rule = any_search();
  const auto [type, loss_scale, weight_scale] =
      GENERATE(std::tuple(Type::fp64, 0x1p-301, 0x1p77), std::tuple(Type::fp32, 0x1p33, 0x1p-21));
  std::vector objectives{rosenbrock(6), quadratic(9)};
  if (rule.name() == Lbfgs::rule_name) objectives.push_back(obstacle(7));
  const auto scaled = [](Values values, double factor) {
    for (double& value : values) value *= factor;
    return values;
  };
  for (const Objective& plain : objectives) {
    const Objective other{[&, f = loss_scale, w = weight_scale](const Values& x) {
                            const Evaluated found = plain.at(scaled(x, 1 / w));
                            return Evaluated{found.loss * f, scaled(found.gradient, f / w)};
                          },
                          scaled(plain.start, weight_scale), scaled(plain.lower, weight_scale),
                          scaled(plain.upper, weight_scale)};
    Rig first(plain.problem(rule, type));
    Rig second(other.problem(rule, type));
    CHECK(same_bits(path_of(second, other, 30), scaled(path_of(first, plain, 30), weight_scale)));
  }
}

TEST_CASE("Threads, instructions, chunks and strides change no bit of the path", "[search]") {
  const Rule rule = any_search();
  const Objective objective = rule.name() == Lbfgs::rule_name ? obstacle(24) : rosenbrock(576);
  Problem problem = objective.problem(rule);
  Rig plain(problem, with_threads(1));
  const Values expected = path_of(plain, objective, 12);
  for (const auto set : instruction_sets()) {
    const Tuned tuned({.chunk_size = 48, .instruction_set = set});
    Rig rig(spaced(problem, Spacing::one_component, Spacing::reversed), with_threads(3));
    CHECK(same_bits(path_of(rig, objective, 12), expected));
    CHECK(rig.guards_intact());
  }
}

TEST_CASE("A search converges although a tenth of the evaluations fail", "[search]") {
  Random random(GENERATE(1, 2, 3));
  Objective objective = rosenbrock(2);
  objective.at = [&, exact = objective.at](const Values& x) {
    Evaluated found = exact(x);
    if (random.chance(0.1))
      (random.chance(0.5) ? found.loss : found.gradient[1]) =
          random.chance(0.5) ? not_a_number : -infinity;
    return found;
  };
  Rig rig(objective.problem(any_search()));
  path_of(rig, objective, 150);
  CHECK(rig.optimizer.report().stop_reason == StopReason::converged);
  CHECK(is_at_ones(rig));
}

TEST_CASE("A search that cannot go on ends at its best point, and says why", "[search]") {
  const Rule rule = any_search();
  const Objective sound = rosenbrock(2);
  const auto reason_with = [&](const auto& spoil) {
    const Objective spoilt{[&](const Values& x) { return spoil(sound.at(x)); }, sound.start};
    Rig rig(spoilt.problem(rule));
    path_of(rig, spoilt, 50);
    CHECK(near(rig.weights("w.0"), sound.start, 1e-12));
    return rig.optimizer.report().stop_reason;
  };
  CHECK(reason_with([](const Evaluated& e) { return Evaluated{not_a_number, e.gradient}; }) ==
        StopReason::non_finite);
  CHECK(reason_with([](const Evaluated& e) { return Evaluated{-e.loss, e.gradient}; }) ==
        StopReason::stalled);
  CHECK(reason_with([](const Evaluated& e) { return Evaluated{e.loss, {0, 0}}; }) ==
        StopReason::converged);
}

TEST_CASE("The limit and restore_best leave the best point, from which a search goes on",
          "[search]") {
  const Objective plain = rosenbrock(2);
  for (int limit = 1; limit < 14; ++limit) {
    double least = infinity;
    const Objective objective{[&](const Values& x) {
                                least = std::min(least, plain.at(x).loss);
                                return plain.at(x);
                              },
                              plain.start};
    Rig limited(objective.problem(Lbfgs{.max_evaluations = limit}));
    Rig restored(objective.problem(Lbfgs{}));
    path_of(limited, objective);
    path_of(restored, objective, limit);
    restored.optimizer.restore_best();
    CHECK(limited.optimizer.report().stop_reason == StopReason::evaluation_limit);
    for (const Rig* rig : {&limited, &restored}) {
      CHECK(rig->optimizer.report().loss == least);
      CHECK(plain.at(rig->weights("w.0")).loss == least);
    }
    limited.optimizer.set_rule("group", Lbfgs{});
    path_of(limited, objective, limit == 13 ? 70 : 0);
    CHECK((limit < 13 ? !limited.optimizer.report().finished : bool(is_at_ones(limited))));
  }
}

TEST_CASE("Looks at the best point only delay the path", "[search]") {
  const Objective objective = rosenbrock(4);
  const Rule rule = any_search();
  Rig straight(objective.problem(rule));
  Rig watched(objective.problem(rule));
  path_of(straight, objective, 20);
  evaluate(watched, objective);
  for (int k = 1; k < 20; ++k) {
    watched.optimizer.restore_best();
    path_of(watched, objective, 2);
  }
  CHECK(same_bits(watched.weights("w.0"), straight.weights("w.0")));
  const auto look_at_each_step = [&] {
    for (int k = 0; k < 20; ++k) {
      watched.optimizer.restore_best();
      evaluate(watched, objective);
    }
  };
  CHECK(refused(look_at_each_step, {"restore_best", "two steps"}));
}

TEST_CASE("Weights that are set for a new objective survive a failure", "[search]") {
  const Objective objective = rosenbrock(2);
  Rig rig(objective.problem(any_search()));
  path_of(rig, objective, 5);
  rig.tensors.at("w.0").weight.write({0.5, 0.5});
  rig.optimizer.objective_changed();
  rig.step({{"w.0", {1, 1}}}, {.loss = not_a_number});
  rig.optimizer.restore_best();
  CHECK(rig.weights("w.0") == Values{0.5, 0.5});
}

TEST_CASE("Neither a steep start nor tiny weights end a search early", "[search]") {
  const Objective steep{[](const Values& x) {
                          return Evaluated{std::exp(x[0] - 1) - x[0], {std::exp(x[0] - 1) - 1}};
                        },
                        {40}};
  Objective tiny = rosenbrock(2);
  tiny.start = {1e-100, 1e-100};
  const Rule rule = any_search();
  for (const Objective& objective : {steep, tiny}) {
    Rig rig(objective.problem(rule));
    path_of(rig, objective, 200);
    CHECK(rig.optimizer.report().stop_reason == StopReason::converged);
    CHECK(is_at_ones(rig, 1e-2));
  }
}

TEST_CASE("After objective_changed a search finds the new minimum", "[search]") {
  const Objective first = quadratic(2), second = rosenbrock(2);
  Rig rig(first.problem(any_search()));
  path_of(rig, first, GENERATE(3, 100));
  rig.optimizer.objective_changed();
  path_of(rig, second, 100);
  CHECK(rig.optimizer.report().finished);
  CHECK(is_at_ones(rig));
}

TEST_CASE("A new objective starts from the best point, and not from a trial", "[search]") {
  // Long steps leave the domain of the logarithm.
  const Objective objective{[](const Values& x) {
                              return Evaluated{x[0] + x[1] - std::log(x[0]) - std::log(x[1]),
                                               {1 - 1 / x[0], 1 - 1 / x[1]}};
                            },
                            {20, 30}};
  const Rule rule = any_search();
  for (int steps = 1; steps < 15; ++steps) {
    CAPTURE(steps);
    Rig restored(objective.problem(rule));
    Rig stepped(objective.problem(rule));
    Rig asked(objective.problem(rule));
    for (Rig* rig : {&restored, &stepped, &asked}) path_of(*rig, objective, steps);
    const Values trial = stepped.weights("w.0");
    restored.optimizer.restore_best();
    for (Rig* rig : {&restored, &stepped, &asked}) rig->optimizer.objective_changed();
    CHECK(stepped.weights("w.0") == trial);  // the caller may have evaluated there already
    evaluate(stepped, objective);
    asked.optimizer.restore_best();
    const Values expected = path_of(restored, objective, 200);
    CHECK(is_at_ones(restored));
    for (Rig* rig : {&stepped, &asked}) CHECK(same_bits(path_of(*rig, objective, 200), expected));
  }
}

TEST_CASE("Narrower bounds start the search again from the best point", "[search]") {
  const Objective objective = rosenbrock(2);
  Rig rig(objective.problem(Lbfgs{}));
  evaluate(rig, objective);
  REQUIRE(rig.weights("w.0")[1] > objective.start[1]);
  rig.optimizer.set_group_options("group", {.upper_bound = objective.start[1]});
  CHECK(path_of(rig, objective, 1) == objective.start);
}

TEST_CASE("One edited weight is enough to start from the present weights", "[search]") {
  const Tuned tuned({.chunk_size = 48});
  const Objective objective = rosenbrock(100);
  Rig rig(objective.problem(any_search()), with_threads(3));
  path_of(rig, objective, 5);
  rig.optimizer.objective_changed();
  Values edited = rig.weights("w.0");
  double& weight = edited[GENERATE(0, 61, 99)];
  weight = std::nextafter(weight, infinity);
  rig.tensors.at("w.0").weight.write(edited);
  evaluate(rig, objective);
  rig.optimizer.restore_best();
  CHECK(rig.weights("w.0") == edited);
}

TEST_CASE("A new objective at each step is refused, since nothing would move", "[search]") {
  const Objective objective = rosenbrock(2);
  Rig rig(objective.problem(any_search()));
  const auto change_at_each_step = [&] {
    for (int k = 0; k < 30; ++k) {
      rig.optimizer.objective_changed();
      evaluate(rig, objective);
    }
  };
  CHECK(refused(change_at_each_step, {"objective_changed", "no new point"}));
}

TEST_CASE("A field in small units cannot make another seem converged", "[search]") {
  const Rule rule = any_search();
  const Objective field = GENERATE(quadratic(4), rosenbrock(4));
  const std::array units{2000.0, GENERATE(1e-3, 1e-6, 1e-9)};
  const auto at = [&](const Values& x) {
    Evaluated sum{0, {}};
    for (auto weight = x.begin(); const double unit : units) {
      Values own(4);
      for (double& each : own) each = *weight++ / unit;
      const auto [loss, gradient] = field.at(own);
      sum.loss += loss;
      for (const double each : gradient) sum.gradient.push_back(each / unit);
    }
    return sum;
  };
  Objective objective{at, Values(8, 3 * units[1])};
  std::fill_n(objective.start.begin(), 4, 3 * units[0]);
  Rig rig(objective.problem(rule));
  path_of(rig, objective, 300);
  const Report report = rig.optimizer.report();
  CAPTURE(units[1], report.loss);
  CHECK((report.stop_reason != StopReason::converged || report.loss < 1e-3));  // the least is 0
}

TEST_CASE("A start outside the bounds is moved inside, and frozen cells stay", "[search]") {
  const Values start{9, not_a_number, -infinity, 7};
  const TensorOptions mask{.step_factor = Array(Type::fp64, {1, 0, 1, 0}).view()};
  Problem problem = one_group(Lbfgs{}, {{"w.0", start, Type::fp64, false, mask}, {"idle", {9}}});
  problem.groups[0].options.upper_bound = 2;
  Rig rig(problem);
  const Objective objective{[](const Values& x) {
                              return Evaluated{std::pow(x[0] - 1, 2),
                                               {2 * (x[0] - 1), not_a_number, 0, 1}};
                            },
                            start};
  CHECK(path_of(rig, objective, 1)[0] == 2);
  path_of(rig, objective, 10);
  CHECK(near(rig.weights("w.0"), {1, not_a_number, -infinity, 7}, 1e-8));
  CHECK(rig.weights("idle") == Values{9});
}

TEST_CASE("The loss is accumulated with the gradient, and a snapshot holds it", "[search]") {
  const Objective objective = rosenbrock(3);
  Problem problem = objective.problem(any_search());
  Rig plain(problem);
  problem.options.accumulation = {.calls = 2, .mean = true};
  Rig rig(problem);
  const auto half = [&](double share) {
    auto [loss, gradient] = objective.at(rig.weights("w.0"));
    for (double& element : gradient) element *= share;
    rig.step({{"w.0", gradient}}, {.zero_grad = true, .loss = loss * share});
  };
  for (int k = 0; k < 12; ++k) {
    evaluate(plain, objective);
    half(4);
    const Snapshot snapshot = rig.optimizer.snapshot();
    for (int call = 0; call < 4; ++call) half(1);
    rig.optimizer.restore(snapshot);
    half(-2);
    REQUIRE(same_bits(rig.weights("w.0"), plain.weights("w.0")));
  }
  CHECK(rig.optimizer.report().loss == plain.optimizer.report().loss);
  CHECK(rig.gradients_are({{"w.0", Values(3)}}));
}

TEST_CASE("What makes no sense in a search is refused by name", "[search]") {
  const auto refuses = [](const auto& change, const std::vector<std::string>& words) {
    Problem problem = rosenbrock(2).problem(Lbfgs{});
    change(problem, problem.groups[0]);
    return refused([&] { Rig{problem}; }, words);
  };
  CHECK(refuses([](Problem& p, GroupSpec&) { p.options.clip_norm = 1; }, {"clip_norm", "lbfgs"}));
  CHECK(
      refuses([](Problem& p, GroupSpec&) { p.options.loss_scaling.emplace(); }, {"loss_scaling"}));
  CHECK(refuses([](Problem& p, GroupSpec&) { p.options.skip_non_finite = true; },
                {"skip_non_finite"}));
  CHECK(refuses([](Problem&, GroupSpec& g) { g.options.schedule.warmup_steps = 2; }, {"schedule"}));
  CHECK(refuses([](Problem&, GroupSpec& g) { g.options.average.emplace(); }, {"average"}));
  CHECK(refuses([](Problem&, GroupSpec& g) { g.options.moments = Moments::int8; }, {"moments"}));
  CHECK(refuses([](Problem&, GroupSpec& g) { g.tensors[0].type = Type::bf16; }, {"16 bits"}));
  CHECK(refuses([](Problem&, GroupSpec& g) { g = {"g", Broyden{}, {}, {.lower_bound = 0}}; },
                {"lower_bound", "broyden"}));
  CHECK(refuses([](Problem& p, GroupSpec&) { p.groups.push_back({"b", Adam{}}); },
                {"adam", "one search"}));
  CHECK(refuses([](Problem& p, GroupSpec&) { p.groups.push_back({"b", Lbfgs{.history_size = 2}}); },
                {"other settings"}));
  CHECK(refused([] { Rig{torsion(3).problem(Broyden{})}; }, {"lower_bound", "broyden"}));
  CHECK(refused([] { Rig{one_group(Broyden{}, {{"w", Values(2'000'000)}})}; },
                {"2000000 weights", "GiB"}));

  Rig rig(rosenbrock(2).problem(Lbfgs{}));
  CHECK(refused([&] { rig.optimizer.step(); }, {"no loss"}));
  CHECK(refused([&] { rig.optimizer.measure({.loss = 1}); }, {"measure"}));
  CHECK(refused([&] { rig.optimizer.step({.tensor_norms = true, .loss = 1}); }, {"tensor_norms"}));
  CHECK(refused([&] { rig.optimizer.set_learning_rate("group", 1); }, {"set_learning_rate"}));
  CHECK(rig.optimizer.report().evaluations == 0);
  CHECK(refused([] { Rig(one_group(Adam{}, {})).optimizer.restore_best(); },
                {"restore_best", "lbfgs"}));
}

}  // namespace
}  // namespace fusestep::test
