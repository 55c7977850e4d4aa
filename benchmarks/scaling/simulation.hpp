// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "planned_step.hpp"

namespace bench {

/// A cluster whose switches never block. Rates are in bytes a second, each way.
struct Cluster {
  int ranks_per_node = 4;
  double link_rate = 25e9;   ///< each rank has one link to the network
  double node_rate = 300e9;  ///< between a rank and the others of its node
  double latency = 2e-6;
  double launch = 10e-6;  ///< the kernel and the fence before each round

  [[nodiscard]] bool share_a_node(int a, int b) const {
    return a / ranks_per_node == b / ranks_per_node;
  }
};

/// The seconds until every rank has sent and received all messages of a step. SimGrid allows one
/// simulation in a process.
double simulate(const Cluster& cluster, const PlannedStep& plan);

}  // namespace bench
