// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "rank_grid.hpp"

#include <vector>

namespace fusestep::detail {

/// The ranks that hold the same block of a tensor as this one. Among themselves they treat it as
/// all ranks do a replicated tensor.
struct Holders {
  std::vector<int> ranks;
  int place;      ///< of this rank in `ranks`
  RankGrid grid;  ///< which knows them by their places
  int number;     ///< the same on all ranks, and different for each way of dividing tensors
};

}  // namespace fusestep::detail
