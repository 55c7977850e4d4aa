// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "chunks.hpp"
#include "range.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Tensors sorted into batches, each of which one launch serves, and cut into chunks.
struct BatchPlan {
  struct Tensor {
    int batch;    ///< batches are numbered from 0, and none is empty
    Range owned;  ///< the elements whose state this rank holds
  };
  struct Extent {
    Range members{};
    Range chunks{};
    std::int64_t elements = 0;
    std::int64_t most_chunks = 0;  ///< of any one tensor
  };

  BatchPlan() = default;
  BatchPlan(std::span<const Tensor> tensors, std::int64_t chunk_size);

  std::vector<Extent> batches;
  std::vector<std::int32_t> members;  ///< tensors, batch by batch
  std::vector<Chunk> chunks;          ///< also batch by batch
  std::vector<Range> chunks_of_tensor;
};

/// Chunks that cover tensors of these sizes whole. Every rank holds such a table for the whole
/// model, so its chunks are longer.
std::vector<Chunk> plan_whole_tensors(std::span<const std::int64_t> sizes, std::int64_t chunk_size);

}  // namespace fusestep::detail
