// SPDX-License-Identifier: Apache-2.0
#include "plan/batches.hpp"

#include <algorithm>
#include <numeric>

namespace fusestep::detail {

BatchPlan::BatchPlan(std::span<const Tensor> tensors, std::int64_t chunk_size)
    : members(tensors.size()), chunks_of_tensor(tensors.size()) {
  std::iota(members.begin(), members.end(), 0);
  std::ranges::stable_sort(members, {}, [&](std::int32_t index) { return tensors[index].batch; });
  for (std::int64_t place = 0; const std::int32_t index : members) {
    const std::int64_t first_chunk = std::ssize(chunks);
    if (tensors[index].batch == std::ssize(batches)) {
      batches.push_back({.members = {.begin = place}, .chunks = {.begin = first_chunk}});
    }
    append_chunks(chunks, index, tensors[index].owned, chunk_size);
    chunks_of_tensor[index] = {.begin = first_chunk, .end = std::ssize(chunks)};

    Extent& batch = batches.back();
    batch.members.end = ++place;
    batch.chunks.end = std::ssize(chunks);
    batch.elements += tensors[index].owned.size();
    batch.most_chunks = std::max(batch.most_chunks, chunks_of_tensor[index].size());
  }
}

std::vector<Chunk> plan_whole_tensors(std::span<const std::int64_t> sizes,
                                      std::int64_t chunk_size) {
  std::vector<Chunk> chunks;
  for (std::int32_t index = 0; const std::int64_t size : sizes) {
    append_chunks(chunks, index++, {.end = size}, whole_tensor_chunks * chunk_size);
  }
  return chunks;
}

}  // namespace fusestep::detail
