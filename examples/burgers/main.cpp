// SPDX-License-Identifier: Apache-2.0
// Trains a physics-informed network for Burgers' equation with each of the rules, and compares
// their errors after the same number of gradients.
#include "burgers/chart.hpp"
#include "burgers/network.hpp"
#include "burgers/problem.hpp"
#include "common/ranks.hpp"

#include <fusestep/fusestep.hpp>

#include <CLI/CLI.hpp>

#include <cstdio>
#include <map>

namespace example {
namespace {

struct Plan {
  int gradients = 2000;
  int points = 4096;
  int redraw = 100;
  unsigned seed = 1;
};

/// Each rate gave the least error among 0.001, 0.003, 0.01 and 0.03, with 2,048 points.
std::map<std::string, fusestep::Rule> all_rules() {
  return {{"adam", fusestep::Adam{.lr = 0.003}},
          {"broyden", fusestep::Broyden{.tolerance = 0}},
          {"lamb", fusestep::Lamb{.lr = 0.01}},
          {"lbfgs", fusestep::Lbfgs{.history_size = 50, .tolerance = 0}},
          {"lion", fusestep::Lion{.lr = 0.001}},
#if FUSESTEP_HAS_KOKKOS_KERNELS
          {"muon", fusestep::Muon{.lr = 0.01}},
#endif
          {"schedule-free", fusestep::ScheduleFree{.lr = 0.01, .warmup_steps = 100}},
#if FUSESTEP_HAS_LAPACK
          {"soap", fusestep::Soap{.lr = 0.01, .precondition_frequency = 2}},
#endif
          {"sgd", fusestep::Sgd{.lr = 0.01, .momentum = 0.9}}};
}

bool searches(const std::string& name) { return name == "lbfgs" || name == "broyden"; }

fusestep::Optimizer optimizer_for(const std::string& name, const Network& network, int steps) {
  const fusestep::Rule rule = all_rules().at(name);
  fusestep::GroupOptions options;
  if (!searches(name) && name != "schedule-free")
    options.schedule = {.decay = fusestep::Decay::cosine, .total_steps = steps};
  // Muon is for the hidden layers' matrices alone.
  fusestep::Group hidden("hidden", rule, options);
  fusestep::Group others("others", name == "muon" ? all_rules().at("adam") : rule, options);
  for (int k = 0; k < Network::layers; ++k) {
    const std::string layer = std::to_string(k);
    (k == 0 || k + 1 == Network::layers ? others : hidden)
        .add("weight" + layer, network.weights[k].weight, network.gradients[k].weight);
    others.add("bias" + layer, network.weights[k].bias, network.gradients[k].bias);
  }
  return {Kokkos::DefaultExecutionSpace(), {hidden, others}};
}

Curve train(const std::string& name, const Plan& plan, const Reference& reference) {
  std::mt19937_64 random(plan.seed);  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are repeatable
  Network network(random);
  Network::Points points = uniform_points(random, plan.points);
  Curve curve{name, {{0, reference.error_of(network)}}};
  fusestep::Optimizer optimizer = optimizer_for(name, network, plan.gradients);
  for (int done = 1; done <= plan.gradients; ++done) {
    optimizer.step({.loss = network.evaluate(points)});
    if (done % plan.redraw != 0 && done < plan.gradients) continue;

    if (searches(name)) optimizer.restore_best();
    if (name == "schedule-free") optimizer.swap_averages();
    curve.points.push_back({done, reference.error_of(network)});
    points = adapted_points(random, plan.points, network);
    if (name == "schedule-free") optimizer.swap_averages();
    if (searches(name)) optimizer.objective_changed();
  }
  return curve;
}

int compare(const Ranks& /*ranks*/, int argc, char** argv) {
  Plan plan;
  std::vector<std::string> names;
  for (const auto& [name, rule] : all_rules()) names.push_back(name);
  std::string chart;
  CLI::App app("Trains a physics-informed network for Burgers' equation with each rule.");
  app.add_option("--rules", names, "Only these rules")->check(CLI::IsMember(names));
  app.add_option("--gradients", plan.gradients, "For each rule")->check(CLI::PositiveNumber);
  app.add_option("--points", plan.points, "Collocation points")->check(CLI::Range(1, 1'000'000));
  app.add_option("--redraw", plan.redraw, "Gradients between new points")
      ->check(CLI::PositiveNumber);
  app.add_option("--seed", plan.seed, "For the first weights and the points");
  app.add_option("--chart", chart, "Draw the errors in this SVG file");
  CLI11_PARSE(app, argc, argv);

  const Reference reference;
  std::vector<Curve> curves;
  for (const std::string& name : names) {
    const Kokkos::Timer timer;
    curves.push_back(train(name, plan, reference));
    std::printf("%-14s error %.2e after %d gradients and %.0f s\n", name.c_str(),
                curves.back().points.back().error, plan.gradients, timer.seconds());
    static_cast<void>(std::fflush(stdout));
  }
  if (!chart.empty()) draw(chart, curves);
  return 0;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::run(argc, argv, example::compare); }
