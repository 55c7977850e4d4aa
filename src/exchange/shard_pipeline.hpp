// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "exchange/distribution.hpp"
#include "exchange/pipeline.hpp"

#include <memory>

namespace fusestep::detail {

struct ShardPipelineOptions {
  bool uses_collectives;
  bool hierarchical;
  bool stages_on_host;
};

/// The transports `pairwise` and `collectives`, still without tensors. Each set of tensors is one
/// bucket, of which a rank owns one consecutive shard. Collective; `ranks` are MPI's.
std::unique_ptr<Pipeline> make_shard_pipeline(const Device& device,
                                              const Distribution& distribution,
                                              const Channel& ranks,
                                              const ShardPipelineOptions& options);

}  // namespace fusestep::detail
