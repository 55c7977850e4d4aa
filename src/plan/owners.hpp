// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "shard_loads.hpp"

#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// The matrix products of one tensor.
struct MatrixJob {
  double cost;
  std::vector<std::int64_t> cuts;  ///< where it may be divided: rising elements, from 0 to its size
};

/// Gives each job to the workers: the costliest first, each to the least loaded. A job that is
/// large beside a worker's share is divided among several. `loads` holds the workers' loads so far,
/// and is updated.
std::vector<std::vector<Part>> assign_owners(const std::vector<MatrixJob>& jobs,
                                             std::vector<double>& loads);

}  // namespace fusestep::detail
