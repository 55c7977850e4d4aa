// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "common/ranks.hpp"

#include <fusestep/fusestep.hpp>

#include <vector>

namespace example {

/// Makes an optimizer. On several ranks it is sharded and sums the ranks' gradients. With
/// `overlap`, the gradients are sent in the background, if MPI allows a second thread.
inline fusestep::Optimizer make_optimizer([[maybe_unused]] const Ranks& ranks,
                                          const std::vector<fusestep::Group>& groups,
                                          const fusestep::Options& options,
                                          [[maybe_unused]] bool overlap = false) {
  const Kokkos::DefaultExecutionSpace execution;
#if FUSESTEP_HAS_MPI
  if (ranks.count > 1) {
    const fusestep::Sharding sharding{.comm = MPI_COMM_WORLD,
                                      .reduction = fusestep::Reduction::sum,
                                      .overlap = overlap && ranks.allows_threads};
    return {execution, groups, options, sharding};
  }
#endif
  return {execution, groups, options};
}

}  // namespace example
