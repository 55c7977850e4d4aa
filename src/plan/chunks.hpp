// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "range.hpp"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// A run of one tensor's elements: what a team or a thread works on at a time.
struct Chunk {
  std::int64_t begin;     ///< its first element, counted from the tensor's start
  std::int64_t work_end;  ///< the cost of all chunks up to and with this one, to balance threads
  std::int32_t tensor;
  std::int32_t count;
};

/// Starting a chunk costs about as much as so many elements.
inline constexpr std::int64_t chunk_overhead = 64;

/// The chunks of the table that a rank keeps of the whole model are so many times as long.
inline constexpr std::int64_t whole_tensor_chunks = 8;

/// Sums over rows and columns are formed in bands of so many chunks, which no shard divides.
inline constexpr std::int64_t band_chunks = 16;

/// Appends the chunks of `elements`, which starts on a chunk edge.
inline void append_chunks(std::vector<Chunk>& chunks, std::int32_t tensor, Range elements,
                          std::int64_t chunk_size) {
  for (std::int64_t begin = elements.begin; begin < elements.end; begin += chunk_size) {
    const std::int64_t count = std::min(chunk_size, elements.end - begin);
    const std::int64_t before = chunks.empty() ? 0 : chunks.back().work_end;
    chunks.push_back({.begin = begin,
                      .work_end = before + count + chunk_overhead,
                      .tensor = tensor,
                      .count = static_cast<std::int32_t>(count)});
  }
}

/// The chunks, out of `count` consecutive ones, that give `worker` an equal share of the work.
inline Range share_of_chunks(const Chunk* chunks, std::int64_t count, int worker, int workers) {
  const Range work{.begin = chunks[0].work_end - chunks[0].count,
                   .end = chunks[count - 1].work_end};
  const auto first_past = [&](std::int64_t done) {
    return std::partition_point(chunks, chunks + count,
                                [&](const Chunk& c) { return c.work_end - c.count / 2 <= done; }) -
           chunks;
  };
  const Range share = work.part(worker, workers);
  return {.begin = first_past(share.begin), .end = first_past(share.end)};
}

}  // namespace fusestep::detail
