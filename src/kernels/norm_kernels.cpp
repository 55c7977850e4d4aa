// SPDX-License-Identifier: Apache-2.0
// Each tensor's norms. These kernels run around a rule's own, and so serve any rule.

#include "formats/coded_moments.hpp"
#include "kernels/chunk_kernel.hpp"
#include "kernels/kernels.hpp"
#include "kernels/sum_tree.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

struct CopiedChunks {
  WeightCopies copies;
  std::int64_t first_copied;

  template <class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real* copy_of(std::int64_t index) const {
    return reinterpret_cast<Real*>(copies.data + (index - first_copied) * copies.chunk_bytes);
  }
};

/// A chunk of the weights, and of the gradient that the update applies.
struct NormedChunk {
  Weights weights;
  StridedNumbers gradient;
  const CellLimits* limits;
  bool has_gradient;

  KOKKOS_FORCEINLINE_FUNCTION NormedChunk(const Tables& tables, const Chunk& chunk)
      : weights(tables.weights(chunk)),
        gradient(tables.gradient(chunk, tables.progress[chunk.tensor].had_own_gradient)),
        limits(tables.tensors[chunk.tensor].limits),
        has_gradient(gradient.exists() && (tables.progress[chunk.tensor].had_own_gradient ||
                                           tables.has_gradient(chunk.tensor))) {}

  template <class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feeds<4> feeds(const Real* copy) const {
    const Feed visible = can_freeze(limits) ? Feed::irregular() : weights.visible.feed();
    return {{{copy, sizeof(Real)},
             visible,
             weights.master_feed(),
             has_gradient ? gradient.feed() : visible}};
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feeds<2> weight_feeds() const {
    const Feed visible = weights.visible.feed_if_dense();
    return {{visible, weights.master_data != nullptr ? weights.master_feed() : visible}};
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION const Real* unfrozen(const Real* values, std::int64_t index, int n,
                                                   Real* scratch) const {
    return can_freeze(limits) ? limits->without_frozen<Walk>(values, index, n, scratch) : values;
  }
};

// To keep a CPU's memory busy throughout, the first kernel prefetches the next chunk's gradient,
// the rule's kernel its state, and the last its weights.

struct MeasureBefore : CopiedChunks {
  static constexpr const char* label = "FuseStep::TensorNorms::before";

  template <class Real, class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const ChunkWalk& chunk_walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const NormedChunk arrays(tables, chunk);
    Real* copy = copy_of<Real>(index);
    const auto add = [&]<class Walk>(const Walk&, int offset, int n, auto* squares) {
      alignas(64) Real scratch[2][Walk::strip];
      Real* finite = scratch[1];
      const Real* weights = arrays.weights.load<Walk>(offset, n, scratch[0]);
      Real* kept = Walk::is_one_thread ? copy + offset : scratch[0];
      Walk::template each<Real>(n, Feeds<1>{{arrays.gradient.feed_if_dense()}},
                                chunk.count + offset, [&](int i) {
                                  kept[i] = weights[i];
                                  finite[i] = finite_part(weights[i]);
                                });
      Walk::put(copy + offset, n, kept);
      squares[0].add(arrays.unfrozen<Walk>(finite, chunk.begin + offset, n, finite), n);
      if (!arrays.has_gradient) return;
      const Real* gradients = arrays.gradient.load<Walk>(offset, n, scratch[0]);
      squares[1].add(arrays.unfrozen<Walk>(gradients, chunk.begin + offset, n, scratch[0]), n);
    };
    chunk_walk.template sum_strips<2>(chunk.count, arrays.feeds(copy), tables.partials_of(index),
                                      add);
  }
};

struct MeasureAfter : CopiedChunks {
  static constexpr const char* label = "FuseStep::TensorNorms::after";

  template <class Real, class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const ChunkWalk& chunk_walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const NormedChunk arrays(tables, chunk);
    const bool may_lose = arrays.has_gradient && tables.progress[chunk.tensor].updates &&
                          tensor.moment_type == DataType::int8;
    Real* copy = copy_of<Real>(index);
    const auto add = [&]<class Walk>(const Walk&, int offset, int n, auto* squares) {
      alignas(64) Real scratch[3][Walk::strip];
      const Real* before = Walk::borrow(Walk::read(copy + offset, n), scratch[0]);
      const Real* after = arrays.weights.load<Walk>(offset, n, scratch[1]);
      Real* changes = scratch[2];
      Walk::template each<Real>(n, arrays.weight_feeds(), chunk.count + offset,
                                [&](int i) { changes[i] = change_between(before[i], after[i]); });
      squares[0].add(arrays.unfrozen<Walk>(changes, chunk.begin + offset, n, changes), n);

      const std::int64_t first = tables.place_in_shard(chunk) + offset;
      if (!may_lose || !has_least_codes(tensor, first, n)) return;
      const Real* gradients = arrays.unfrozen<Walk>(
          arrays.gradient.load<Walk>(offset, n, scratch[0]), chunk.begin + offset, n, scratch[0]);
      Real* lost = scratch[1];  // 0 or 1, so that the sum of their squares counts them
      Walk::each(n, [&](int i) { lost[i] = 0; });
      each_coded(tensor, [&](const CodedMoment moment) {
        Walk::each(n, [&](int i) {
          if (i < n && moment.is_below_range(first + i) && gradients[i] != 0) lost[i] = 1;
        });
      });
      squares[1].add(lost, n);
    };
    chunk_walk.template sum_strips<2>(chunk.count, arrays.feeds(copy), tables.partials_of(index),
                                      add);
  }

  template <class Body>
  FUSESTEP_FLAT_FUNCTION static void each_coded(const TensorRecord& tensor, const Body& body) {
    for (int k = 0; k < tensor.state_count; ++k) {
      if (tensor.type_of_state(k) != DataType::int8) continue;
      body(CodedMoment::at(tensor.arrays[k], tensor.code_groups, 0,
                           has_bit(tensor.signed_arrays, k)));
    }
  }

  /// A quick test, which most strips fail.
  FUSESTEP_FLAT_FUNCTION static bool has_least_codes(const TensorRecord& tensor, std::int64_t first,
                                                     int n) {
    std::uint8_t least = 1;
    each_coded(tensor, [&](const CodedMoment moment) {
      for (int i = 0; i < n; ++i) least = Kokkos::min(least, moment.size_of_code(first + i));
    });
    return least == 0;
  }
};

struct SumTensorsKernel {
  static constexpr const char* label = "FuseStep::TensorNorms::sum";
  Tables tables;
  SumTree tree;
  SumPair* sums;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const TensorRecord& tensor = tables.tensors[index];
    tree.add_up(walk, tables, tensor.counts_in_norms ? tensor.chunks() : Range{},
                [&](const SumPair& squares) { sums[index] = squares; });
  }
};

}  // namespace

void launch_measure_before(const Device& device, const Tables& tables, Range chunks,
                           WeightCopies copies) {
  launch_over_chunks(device, tables, chunks, MeasureBefore{{copies, chunks.begin}});
}

void launch_measure_after(const Device& device, const Tables& tables, Range chunks,
                          WeightCopies copies) {
  launch_over_chunks(device, tables, chunks, MeasureAfter{{copies, chunks.begin}});
}

void launch_sum_tensors(const Device& device, const Tables& tables, std::int64_t chunks,
                        std::int64_t tensors, SumPair* sums) {
  const SumTree tree = build_sum_tree(device, tables, Sums::of_rule, {.end = chunks});
  launch_walk(device, tensors, SumTensorsKernel{tables, tree, sums});
}

}  // namespace fusestep::detail
