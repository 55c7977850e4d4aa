// SPDX-License-Identifier: Apache-2.0
// Counts, models and simulates a step of GPT-2 small in 16 bits, and prints one line of JSON.

#include "gpt2.hpp"
#include "simulation.hpp"

#include <algorithm>
#include <exception>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>

namespace {

using bench::PlannedStep;

/// SimGrid would take hours to simulate more ranks.
constexpr int most_simulated_ranks = 1024;

/// The seconds of a rank that never waits for another, and has one round under way at a time.
double model(const bench::Cluster& cluster, const PlannedStep::Jobs& jobs, int rank) {
  const auto seconds_of = [&](const std::vector<PlannedStep::Transfer>& transfers) {
    double seconds = 0;
    for (const auto& [peer, bytes] : transfers) {
      seconds += static_cast<double>(bytes) /
                 (cluster.share_a_node(rank, peer) ? cluster.node_rate : cluster.link_rate);
    }
    return seconds;
  };
  double total = 0;
  for (const auto* direction : {&jobs.reduce, &jobs.gather}) {
    for (const PlannedStep::Job& job : *direction) {
      for (const PlannedStep::Round& round : job) {
        total += cluster.launch + cluster.latency +
                 std::max(seconds_of(round.sends), seconds_of(round.receives));
      }
    }
  }
  return total;
}

void report(int ranks) {
  const bench::Cluster cluster;
  const bench::Sizes sizes = bench::gpt2_small();
  const PlannedStep plan(sizes, bench::nodes_of(ranks, {cluster.ranks_per_node}));
  const double once = (2 + 2) * static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
  const double nodes = static_cast<double>(ranks) / cluster.ranks_per_node;

  PlannedStep::Count most;
  double modelled = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const PlannedStep::Jobs jobs = plan.jobs_of(rank);
    const PlannedStep::Count count = jobs.count();
    most = {.rounds = std::max(most.rounds, count.rounds),
            .bytes = std::max(most.bytes, count.bytes)};
    modelled = std::max(modelled, model(cluster, jobs, rank));
  }
  const std::string simulated =
      ranks <= most_simulated_ranks ? std::to_string(simulate(cluster, plan)) : "null";
  std::cout << R"({"ranks": )" << ranks << R"(, "rounds": )" << most.rounds
            << R"(, "bytes_over_ring": )"
            << static_cast<double>(most.bytes) / (once * (ranks - 1) / ranks) << R"(, "least": )"
            << once * (nodes - 1) / nodes / (cluster.ranks_per_node * cluster.link_rate)
            << R"(, "modelled": )" << modelled << R"(, "simulated": )" << simulated << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 || std::stoi(argv[1]) < 8)
    throw std::runtime_error("expected a number of ranks, from 8");
  report(std::stoi(argv[1]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fusestep-bench-scaling: " << error.what() << '\n';
  return 1;
}
