// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../rules/declaration.hpp"
#include "chunk_weights.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Moves one chunk's average towards the weights that this walk has just stored.
/// They are still in the cache. A loop of its own costs the update's loop no registers on a GPU,
/// where each thread reads only what it wrote itself.
template <class Real, class ChunkWalk>
KOKKOS_FORCEINLINE_FUNCTION void move_average(const ChunkWalk& chunk_walk, const Tables& tables,
                                              std::int64_t index) {
  const Chunk chunk = tables.chunks[index];
  const TensorRecord& tensor = tables.tensors[chunk.tensor];
  const Average& settings = tables.groups[tensor.group].options.average;
  const auto updates = static_cast<double>(tables.progress[chunk.tensor].steps);
  const auto rate =
      Real(Kokkos::fmax(1 - settings.decay, settings.warmup ? 9 / (10 + updates) : 0.0));
  if (rate == 0) return;
  Weights weights = tables.weights(chunk);
  weights.follows_visible = false;  // they have just been stored
  Real* average = tables.part_of<Real>(tensor[TensorArray::average], chunk);
  const Feeds<1> from_memory{{{average, sizeof(Real)}}};
  const Feeds<3> feeds{{from_memory.arrays[0], weights.visible.feed(), weights.master_feed()}};

  chunk_walk.strips(chunk.count, feeds, [&]<class Walk>(const Walk&, int offset, int n) {
    alignas(64) Real scratch[2][Walk::strip];
    const auto fetched = Walk::read(average + offset, n);
    const Real* present = weights.load<Walk>(offset, n, scratch[0]);
    Real* means = Walk::borrow(fetched, scratch[1]);
    Walk::each(n, from_memory, offset, [&](int i) {
      // An average that is not finite could never come back, so it starts again from its weight.
      const Real moved = means[i] + rate * (present[i] - means[i]);
      means[i] =
          Kokkos::fabs(means[i]) <= Kokkos::Experimental::finite_max_v<Real> ? moved : present[i];
    });
    Walk::put(average + offset, n, means);
  });
}

template <class Real, class ChunkWalk>
KOKKOS_FORCEINLINE_FUNCTION void update_average([[maybe_unused]] const ChunkWalk& chunk_walk,
                                                const Tables& tables, std::int64_t index) {
  if (tables.tensors[tables.chunks[index].tensor][TensorArray::average] == nullptr) return;
  if constexpr (shares_stages<ChunkWalk>) {
    SharedStages<ChunkWalk, Real>::update_average(tables, index);
  } else {
    move_average<Real>(chunk_walk, tables, index);
  }
}

}  // namespace fusestep::detail
