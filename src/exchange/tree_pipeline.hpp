// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/barrier.hpp"
#include "comm/link.hpp"
#include "exchange/distribution.hpp"
#include "exchange/pipeline.hpp"
#include "plan/rank_grid.hpp"

#include <memory>

namespace fusestep::detail {

/// The transports `automatic` and `nccl`, still without tensors: each bucket follows its schedule.
/// If there is a `barrier`, the ranks pass it before each reduction.
std::unique_ptr<Pipeline> make_tree_pipeline(const Distribution& distribution,
                                             std::shared_ptr<const RankGrid> grid,
                                             std::shared_ptr<Link> link,
                                             std::shared_ptr<Barrier> barrier, bool stages_on_host);

}  // namespace fusestep::detail
