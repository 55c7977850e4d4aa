// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "rule_kernels.hpp"
#include "sum_tree.hpp"
#include "trust_ratio.hpp"

// The two passes of a rule with trust ratios. The second forms the direction again from the stored
// moments, which moves fewer bytes than keeping it would, and needs no memory.

namespace fusestep::detail {

template <class Rule, class Real>
concept HasDirection =
    requires(const StepOf<Rule, Real> step, Real x, Real (&state)[state_room<Rule>]) {
      step.advance(x, state);
      { step.direction(x, state) } -> std::same_as<Real>;
      { step.lr } -> std::convertible_to<double>;
      { step.takes_norm_of_master } -> std::convertible_to<bool>;
    };

/// The first pass over a row of the strip at `start`.
template <class Real>
struct FindRowDirection {
  int start;
  bool norm_of_visible;
  Real* counted;  ///< gets the strip's weights, as their norm counts them
  Real* directions;

  template <class Rows>
  FUSESTEP_FLAT_FUNCTION void operator()(Rows& rows, int index) const {
    const auto& work = rows.work();
    typename Rows::Values values{};
    rows.load_gradient(values, index);
    rows.load_state(values, index);
    values.each([&](Real gradient, Real, auto& state) {
      work.step.advance(work.true_gradient(gradient), state);
    });
    rows.store_state(values, index);
    // The second pass sees the rounded moments, and the norm must be that of its direction.
    rows.load_state(values, index);
    rows.load_weights(values, index);
    values.each([&](Real& result, Real weight, auto& state) {
      result = work.step.direction(weight, state);
    });
    Rows::copy(values.gradient, directions + (index - start));
    if (norm_of_visible) rows.load_visible_weights(values, index);
    values.each([](Real, Real& weight, auto&) { weight = finite_part(weight); });
    Rows::copy(values.weight, counted + (index - start));
  }
};

/// Advances the moments of one chunk, and sums the squares of its weights and direction. Unless
/// null, `kept` takes the direction of the whole tensor.
template <class Rule, class Real, class ChunkWalk>
KOKKOS_FORCEINLINE_FUNCTION void find_direction(const ChunkWalk& chunk_walk, const Tables& tables,
                                                std::int64_t index, Real* kept) {
  const Chunk chunk = tables.chunks[index];
  ChunkUpdate<Rule, Real> work(tables, chunk);
  const StepOf<Rule, Real> step = work.step;
  const bool norm_of_visible = !step.takes_norm_of_master && work.weights.master_data != nullptr;
  auto streams = work.streams();

  const auto pass = [&]<class Walk>(const Walk& walk, int offset, int n, auto* squares) {
    alignas(64) Real scratch[4][Walk::strip];
    Real* counted = scratch[3];
    const auto directions_at = [&](int at) {
      return kept != nullptr ? kept + chunk.begin + at : scratch[2];
    };
    const int start = offset;
    take_rows<Walk>(work, offset, n,
                    FindRowDirection<Real>{start, norm_of_visible, counted, directions_at(start)});
    if (Walk::is_one_thread && offset > start) {
      squares[0].add(counted, offset - start);
      squares[1].add(directions_at(start), offset - start);
      if (n == 0) return;
    }

    Pack<Walk, Real> visible{};
    if (norm_of_visible) visible = work.weights.visible.template fetch<Walk, Real>(offset, n);
    auto fetched = work.template fetch<Walk>(offset, n);
    StateStrips<Walk, Real, Rule> strips;
    work.load_state(fetched, offset, n, strips);
    const Real* weights = work.load_weights(fetched.weights, offset, n, scratch[0]);
    const Real* gradients = work.load_gradients(fetched, offset, n, scratch[1]);
    Real* directions = directions_at(offset);
    with_known_floor<Walk>(step, [&](const StepOf<Rule, Real>& known) {
      Walk::template each<Real>(n, streams, offset, [&](int i) {
        Real state[state_room<Rule>];
        strips.get(i, state);
        known.advance(work.true_gradient(gradients[i]), state);
        strips.set(i, state);
        directions[i] = known.direction(weights[i], state);
        counted[i] = finite_part(weights[i]);
      });
    });
    work.store_state(walk, fetched, offset, n, strips);
    const bool is_coded = work.template has_coded_moments<Walk>();
    if (is_coded || work.has_random_moments) {  // from the rounded moments, as in a row
      if (is_coded) work.load_state(fetched, offset, n, strips);
      Walk::each(n, [&](int i) {
        Real state[state_room<Rule>];
        strips.get(i, state);
        directions[i] = step.direction(weights[i], state);
      });
    }
    if (norm_of_visible) {
      weights = work.template load_visible<Walk>(visible, offset, n, scratch[0]);
      Walk::each(n, [&](int i) { counted[i] = finite_part(weights[i]); });
    }
    squares[0].add(work.without_frozen(fetched, counted, offset, n, counted), n);
    squares[1].add(work.without_frozen(fetched, directions, offset, n, directions), n);
  };
  work.template sum_strips<2>(chunk_walk, chunk.count, streams, tables.partials + 2 * index, pass);
}

template <class Real>
struct FollowRow {
  Real rate;

  template <class Rows>
  FUSESTEP_FLAT_FUNCTION void operator()(Rows& rows, int index) const {
    typename Rows::Values values{};
    rows.load_weights(values, index);
    rows.load_state(values, index);
    values.each([&](Real, Real& weight, auto& state) {
      weight -= rate * rows.work().step.direction(weight, state);
    });
    rows.store_weights(values, index);
  }
};

/// Moves the weights of one chunk along the direction.
template <class Rule, class Real, class ChunkWalk>
KOKKOS_FORCEINLINE_FUNCTION void follow_direction(const ChunkWalk& chunk_walk, const Tables& tables,
                                                  std::int64_t index) {
  const Chunk chunk = tables.chunks[index];
  ChunkUpdate<Rule, Real> work(tables, chunk);
  const StepOf<Rule, Real> step = work.step;
  const auto rate = Real(work.step.lr * tables.progress[chunk.tensor].trust_ratio);
  auto streams = work.streams(false);

  const auto pass = [&]<class Walk>(const Walk&, int offset, int n) {
    const auto fetched = work.template fetch<Walk>(offset, n, false);
    StateStrips<Walk, Real, Rule> strips;
    alignas(64) Real scratch[Walk::strip];
    work.load_state(fetched, offset, n, strips);
    Real* weights = work.load_weights(fetched.weights, offset, n, scratch);
    Walk::template each<Real>(n, streams, offset, [&](int i) {
      Real state[state_room<Rule>];
      strips.get(i, state);
      weights[i] -= rate * step.direction(weights[i], state);
    });
    work.template store_weights<Walk>(offset, n, weights);
  };
  const auto in_rows = [&](int& offset, int& n) {
    take_rows<ChunkWalk, false>(work, offset, n, FollowRow<Real>{rate});
  };
  work.template strips<false>(chunk_walk, chunk.count, streams, in_rows, pass);
  update_average<Real>(chunk_walk, tables, index);
}

/// Moves the weights of one chunk along a direction that was kept, which spares a CPU the second
/// root and division. Memory would be idle meanwhile, so the loop prefetches the next tensor's
/// first state array, `size` elements on.
template <class Rule, class Real, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void follow_kept(const Walk& walk, const Tables& tables,
                                             std::int64_t index, const Real* kept,
                                             std::int64_t size) {
  const Chunk chunk = tables.chunks[index];
  const ChunkUpdate<Rule, Real> work(tables, chunk);
  const auto rate = Real(work.step.lr * tables.progress[chunk.tensor].trust_ratio);
  const Stream own = work.state[0].stream();
  const Streams<1> next{{{beyond(own.start, size * own.element_bytes), own.element_bytes}}};

  walk.strips(chunk.count, [&](int offset, int n) {
    alignas(64) Real scratch[Walk::strip];
    const auto fetched = work.weights.template fetch<Walk, Real>(offset, n);
    Real* weights = work.load_weights(fetched, offset, n, scratch);
    const Real* directions = kept + chunk.begin + offset;
    Walk::template each<Real>(n, next, offset, [&](int i) { weights[i] -= rate * directions[i]; });
    work.template store_weights<Walk>(offset, n, weights);
  });
  update_average<Real>(walk, tables, index);
}

/// The first pass. A tensor that fits in cache gets both passes here, from the thread that has its
/// first chunk.
template <class Rule, class Real>
struct DirectionKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Optimizer::direction";
  Batch::DirectionCache cache;

  template <class Walk>
  FUSESTEP_FLAT_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Tables& all = this->tables;
    const std::int64_t first = this->first_chunk + item;
    const std::int32_t index = all.chunks[first].tensor;
    const bool updates = all.progress[index].updates;
    const auto find = [&](std::int64_t chunk, Real* kept) {
      if (updates) find_direction<Rule, Real>(walk, all, chunk, kept);
      if (all.zeroes_gradients != 0) zero_gradient<Real>(walk, all, chunk);
    };
    if constexpr (Walk::is_one_thread) {
      const TensorRecord& tensor = all.tensors[index];
      const bool both_passes = updates && all.updates_in_cache(index);
      if (both_passes && first != tensor.first_chunk) return;

      Real* kept = static_cast<Real*>(cache.data) + walk.thread * cache.elements;
      const std::int64_t end = first + (both_passes ? tensor.chunk_count : 1);
      for (std::int64_t chunk = first; chunk < end; ++chunk) {
        find(chunk, both_passes ? kept : nullptr);
      }
      if (!both_passes) return;
      SquareSums squares;
      for (std::int64_t chunk = first; chunk < end; ++chunk)
        squares += squares_of_chunk(all, chunk);
      set_trust_ratio(all, index, squares);
      const std::int64_t size = all.chunks[end - 1].begin + all.chunks[end - 1].count;
      for (std::int64_t chunk = first; chunk < end; ++chunk) {
        follow_kept<Rule, Real>(walk, all, chunk, kept, size);
      }
    } else {
      find(first, nullptr);
    }
  }
};

/// The second pass.
template <class Rule, class Real>
struct TrustedUpdateKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Optimizer::update";
  static constexpr int resident_teams = 4;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Tables& all = this->tables;
    const std::int32_t tensor = all.chunks[this->first_chunk + item].tensor;
    if (!all.progress[tensor].updates || all.updates_in_cache(tensor)) return;
    follow_direction<Rule, Real>(walk, all, this->first_chunk + item);
  }
};

template <class Rule>
void launch_directions(const Device& device, const Tables& tables, const Batch& batch) {
  with_arithmetic(batch.arithmetic, [&](auto real) {
    launch_with_state<Rule>(
        device, batch.chunks.size(), batch.has_coded_moments,
        DirectionKernel<Rule, decltype(real)>{{tables, batch.chunks.begin}, batch.cache},
        tables.chunks + batch.chunks.begin,
        batch.cache.elements > 0 ? batch.cache.threads : INT_MAX);
  });
}

template <class Rule>
const RuleKind* trust_ratio_kind() {
  static_assert(is_well_declared<Rule>() && HasDirection<Rule, float> &&
                HasDirection<Rule, double>);
  static const RuleKind kind =
      kind_with<Rule>(&launch_directions<Rule>, &launch_over_batch<TrustedUpdateKernel, Rule>);
  return &kind;
}

}  // namespace fusestep::detail
