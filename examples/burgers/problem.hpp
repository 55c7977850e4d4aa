// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "burgers/network.hpp"

#include <random>
#include <vector>

namespace example {

/// Draws points evenly over the domain.
Network::Points uniform_points(std::mt19937_64& random, int count);
/// Draws more points where the network's residual is large (Wu et al., arXiv 2207.10289).
Network::Points adapted_points(std::mt19937_64& random, int count, const Network& network);

/// The exact solution on a grid.
class Reference {
 public:
  Reference();
  /// The 2-norm of the network's error, over that of the solution.
  [[nodiscard]] double error_of(const Network& network) const;

 private:
  Network::Points grid_;
  std::vector<double> exact_;
};

}  // namespace example
