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

struct CopyWeights : CopiedChunks {
  static constexpr const char* label = "FuseStep::TensorNorms::copy_weights";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    tables.weights(chunk).copy_to(walk, chunk.count, copy_of<Real>(index));
  }
};

struct MeasureChange : CopiedChunks {
  static constexpr const char* label = "FuseStep::TensorNorms::measure_change";

  template <class Real, class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const ChunkWalk& chunk_walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const Weights weights = tables.weights(chunk);
    const CellLimits* limits = tables.tensors[chunk.tensor].limits;
    Real* copy = copy_of<Real>(index);
    const auto add = [&]<class Walk>(const Walk&, int offset, int n, auto* squares) {
      alignas(64) Real scratch[3][Walk::strip];
      const Real* before = Walk::borrow(Walk::read(copy + offset, n), scratch[0]);
      const Real* after = weights.load<Walk>(offset, n, scratch[1]);
      Real* changes = scratch[2];
      Walk::each(n, [&](int i) { changes[i] = change_between(before[i], after[i]); });
      Real* finite = scratch[1];
      Walk::each(n, [&](int i) { finite[i] = finite_part(before[i]); });
      if (can_freeze(limits)) {
        limits->without_frozen<Walk>(finite, chunk.begin + offset, n, finite);
        limits->without_frozen<Walk>(changes, chunk.begin + offset, n, changes);
      }
      squares[0].add(finite, n);
      squares[1].add(changes, n);
    };
    const Feed visible = can_freeze(limits) ? Feed::irregular() : weights.visible.feed();
    const Feeds<3> feeds{{{copy, sizeof(Real)}, visible, weights.master_feed()}};
    chunk_walk.template sum_strips<2>(chunk.count, feeds, tables.partials_of(index), add);
  }
};

struct MeasureAppliedGradient {
  static constexpr const char* label = "FuseStep::TensorNorms::measure_gradient";

  template <class Real, class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const ChunkWalk& chunk_walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const Progress& progress = tables.progress[chunk.tensor];
    const StridedNumbers gradient = tables.gradient(chunk, progress.had_own_gradient);
    const bool is_present =
        gradient.exists() && (progress.had_own_gradient || tables.has_gradient(chunk.tensor));
    const bool may_lose = progress.updates && tensor.moment_type == DataType::int8;

    const auto add = [&]<class Walk>(const Walk&, int offset, int n, auto* squares) {
      alignas(64) Real scratch[2][Walk::strip];
      const Real* values = gradient.load<Walk>(offset, n, scratch[0]);
      if (can_freeze(tensor.limits)) {
        values = tensor.limits->without_frozen<Walk>(values, chunk.begin + offset, n, scratch[0]);
      }
      squares[0].add(values, n);
      if (!may_lose) return;
      const std::int64_t first = tables.place_in_shard(chunk) + offset;
      Real* lost = scratch[1];  // 0 or 1, so that the sum of their squares counts them
      Walk::each(n, [&](int i) {
        lost[i] = i < n && values[i] != 0 && is_lost(tensor, first + i) ? 1 : 0;
      });
      squares[1].add(lost, n);
    };
    const Feed feed = can_freeze(tensor.limits) ? Feed::irregular() : gradient.feed();
    chunk_walk.template sum_strips<2>(is_present ? chunk.count : 0, Feeds<1>{{feed}},
                                      tables.partials_of(index), add);
  }

  KOKKOS_INLINE_FUNCTION static bool is_lost(const TensorRecord& tensor, std::int64_t in_shard) {
    for (int k = 0; k < tensor.state_count; ++k) {
      const CodedMoment moment = CodedMoment::at(tensor.arrays[k], tensor.code_groups, 0,
                                                 has_bit(tensor.signed_arrays, k));
      if (tensor.type_of_state(k) == DataType::int8 && moment.is_below_range(in_shard)) return true;
    }
    return false;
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

void launch_copy_weights(const Device& device, const Tables& tables, Range chunks,
                         WeightCopies copies) {
  launch_over_chunks(device, tables, chunks, CopyWeights{{copies, chunks.begin}});
}

void launch_measure_change(const Device& device, const Tables& tables, Range chunks,
                           WeightCopies copies) {
  launch_over_chunks(device, tables, chunks, MeasureChange{{copies, chunks.begin}});
}

void launch_measure_applied_gradient(const Device& device, const Tables& tables,
                                     std::int64_t chunks) {
  launch_over_chunks(device, tables, {.end = chunks}, MeasureAppliedGradient{});
}

void launch_sum_tensors(const Device& device, const Tables& tables, std::int64_t chunks,
                        std::int64_t tensors, SumPair* sums) {
  const SumTree tree = build_sum_tree(device, tables, Sums::of_rule, {.end = chunks});
  launch_walk(device, tensors, SumTensorsKernel{tables, tree, sums});
}

}  // namespace fusestep::detail
