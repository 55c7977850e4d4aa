// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/link.hpp"
#include "exchange/distribution.hpp"
#include "exchange/pipeline.hpp"
#include "plan/rank_grid.hpp"

#include <memory>

namespace fusestep::detail {

/// The transports `automatic` and `nccl`, still without tensors: each bucket follows its schedule.
std::unique_ptr<Pipeline> make_tree_pipeline(const Distribution& distribution,
                                             std::shared_ptr<const RankGrid> grid,
                                             std::shared_ptr<Link> link, bool stages_on_host);

}  // namespace fusestep::detail
