// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "average.hpp"
#include "bundle_sweep.hpp"
#include "chunk_arrays.hpp"
#include "plain_sweep.hpp"
#include "rule_kind.hpp"
#include "zero_gradient.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

// The one loop over a tensor's weights. It owns formats, masters, limits, averages and zeroing, so
// that the pass `Each` only computes.

namespace fusestep::detail {

/// What a pass does to one bundle. Its terms go to the strip that starts at `start`.
template <class Form, class Each>
struct ApplyToBundle {
  using Traits = SweepTraits<Form, Each, float>;
  int start = 0;
  bool reads_visible = false;
  float* terms[2] = {};

  template <class Bundles>
  FUSESTEP_FLAT_FUNCTION void operator()(Bundles& bundles, int index) const {
    const auto& work = bundles.work();
    typename Bundles::Values values{};
    if (Traits::reads_gradient) bundles.load_gradient(values, index);
    if (Traits::reads_weight && !Traits::measures) bundles.load_weights(values, index);
    bundles.load_state(values, index);
    if constexpr (Traits::reads_gradient) {
      values.each([&](Cell<float>& cell) { cell.gradient = work.true_gradient(cell.gradient); });
      if (const float decay = gradient_decay_of<float>(work.step); decay != 0) [[unlikely]] {
        values.each([&](Cell<float>& cell) { cell.gradient += decay * finite_part(cell.weight); });
      }
    }
    values.each([&](FullCell<float>& cell) {
      work.give_group_limits(cell);
      Each::apply(work.step, cell);
    });
    if (Traits::writes_state) bundles.store_state(values, index);
    if constexpr (Traits::measures) {
      bundles.load_state(values, index);
      bundles.load_weights(values, index);
      values.visible[0] = values.weight[0];
      values.visible[1] = values.weight[1];
      if (reads_visible) bundles.load_visible_weights(values.visible, index);
      values.each([&](FullCell<float>& cell) { Each::measure(work.step, cell); });
    }
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < Traits::sums; ++k)
      Bundles::copy(values.terms[k], terms[k] + (index - start));
    if (Traits::writes_weight) bundles.store_weights(values, index);
  }
};

/// A pass over one chunk, a strip at a time.
template <class Form, class Each, class Real, class FixedFormats>
class ChunkSweep {
  using Traits = SweepTraits<Form, Each, Real>;
  using Work = ChunkArrays<Form, Each, Real>;
  using Step = StepOf<Form, Real>;
  static constexpr int arrays = array_count<Form> == 0 ? 1 : array_count<Form>;

 public:
  /// `workspace` starts at the chunk.
  KOKKOS_FORCEINLINE_FUNCTION ChunkSweep(const Tables& tables, const Chunk& chunk, Real* workspace,
                                         StateLead lead)
      : work_(tables, chunk),
        feeds_(work_.feeds({workspace, sizeof(Real)})),
        workspace_(workspace) {
    if constexpr (Traits::may_read_visible) {
      reads_visible_ =
          Each::reads_visible_weight(work_.step) && work_.weights.master_data != nullptr;
    }
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < (FUSESTEP_DEVICE_PASS == 0 ? Traits::count : 0); ++k) {
      Feed& state = feeds_.arrays[3 + k];
      const int elements = lead.of_all + (!Traits::reads_gradient && k == 0 ? lead.to_next : 0);
      state.start = beyond(state.start, elements * state.element_bytes);
    }
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < arrays; ++k) {
      if (!has_bit(Traits::line_arrays, k)) continue;
      const MatrixRecord& matrix = tables.matrices[chunk.tensor];
      const Placement& place = has_bit(Traits::row_arrays, k) ? matrix.in_rows : matrix.in_columns;
      const Numbers all{tables.tensors[chunk.tensor].arrays[k], Work::data_type_of_real};
      lines_[k] = StridedNumbers(all.from(place.start), place.strides).from(chunk.begin);
    }
  }

  /// `totals` gets the chunk's sums.
  template <class ChunkWalk>
  FUSESTEP_FLAT_FUNCTION void run(const ChunkWalk& chunk_walk, int size,
                                  [[maybe_unused]] double* totals) {
    if constexpr (Traits::sums == 0) {
      const auto in_bundles = [&](int& offset, int& n) {
        this->template take<ChunkWalk>(offset, n, nullptr, nullptr);
      };
      work_.strips(chunk_walk, size, feeds_, in_bundles,
                   [&]<class Walk>(const Walk& walk, int offset, int n) {
                     this->apply(walk, offset, n, static_cast<typename Walk::PartialSum*>(nullptr));
                   });
    } else {
      work_.template sum_strips<Traits::sums>(
          chunk_walk, size, feeds_, totals,
          [&]<class Walk>(const Walk& walk, int offset, int n, auto* partial) {
            if constexpr (HasBundles<Walk>) {
              alignas(64) Real terms[2][Walk::strip];
              const int start = offset;
              this->template take<Walk>(offset, n, terms[0], terms[1]);
              if (offset > start) Traits::add_terms(partial, terms[0], terms[1], offset - start);
              if (n == 0) return;
            }
            this->apply(walk, offset, n, partial);
          });
    }
  }

 private:
  /// A strip of all that the pass reads and writes. A GPU gives registers only to what is used.
  template <class Walk>
  struct Strips {
    typename Work::template Strips<Walk> state;
    LimitStrips<Walk, Real> limits;
    alignas(64) Real gradients[Walk::strip];
    alignas(64) Real weights[Walk::strip];
    alignas(64) Real visible[Traits::may_read_visible ? Walk::strip : 1];
    alignas(64) Real workspace[Traits::uses_workspace ? Walk::strip : 1];
    alignas(64) Real terms[2][Traits::sums > 0 ? Walk::strip : 1];
    alignas(64) Real lines[arrays][Traits::line_arrays != 0 ? Walk::strip : 1];
  };

  template <class Walk>
  FUSESTEP_FLAT_FUNCTION void take([[maybe_unused]] int& offset, [[maybe_unused]] int& n,
                                   [[maybe_unused]] Real* first,
                                   [[maybe_unused]] Real* second) const {
    if constexpr (Traits::has_fast_loops && std::is_same_v<Real, float>) {
      take_bundles<Walk, FixedFormats>(
          work_, offset, n, ApplyToBundle<Form, Each>{offset, reads_visible_, {first, second}});
    }
  }

  template <class Walk, class PartialSum>
  FUSESTEP_FLAT_FUNCTION void apply(const Walk& walk, int offset, int n,
                                    [[maybe_unused]] PartialSum* partial) const {
    // The limits come first, so that on a GPU their strides take no registers from the loads.
    Strips<Walk> room;
    const bool has_limits = work_.template has_limits<Walk>();
    StripLimits<Real> limits{};
    if (has_limits) limits = work_.load_limits(offset, n, room.limits);

    Pack<Walk, Real> fetched_visible{};
    Pack<Walk, Real> fetched_matrix{};
    if (Traits::may_read_visible && reads_visible_)
      fetched_visible = work_.weights.visible.template fetch<Walk, Real>(offset, n);
    if (Traits::reads_matrix) fetched_matrix = Walk::read(workspace_ + offset, n);
    auto fetched = work_.template fetch<Walk>(offset, n);

    work_.load_state(fetched, offset, n, room.state);
    Real* weights = nullptr;
    const Real* gradients = nullptr;
    const Real* visible = nullptr;
    const Real* lines[arrays] = {};
    Real factor = work_.fine_factor;
    if constexpr (Traits::reads_weight)
      weights = work_.load_weights(fetched.weights, offset, n, room.weights);
    if constexpr (Traits::may_read_visible) {
      visible = work_.template load_visible<Walk>(reads_visible_, fetched_visible, weights, offset,
                                                  n, room.visible);
    }
    if constexpr (Traits::reads_gradient) {
      gradients = work_.load_gradients(fetched, offset, n, room.gradients);
      // A loop of its own, so that a rule without such a decay has a shorter chain of operations.
      if (const Real decay = gradient_decay_of<Real>(work_.step);
          Traits::reads_weight && decay != 0) {
        Walk::each(n, [&](int i) {
          room.gradients[i] = gradients[i] * factor + decay * finite_part(weights[i]);
        });
        gradients = room.gradients;
        factor = 1;
      }
    }
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < arrays; ++k) {
      if (has_bit(Traits::line_arrays, k))
        lines[k] = lines_[k].template load<Walk>(offset, n, room.lines[k]);
    }

    const auto load = [&](int i, FullCell<Real>& cell) {
      if (Traits::reads_gradient) {
        const Real gradient = gradients[i];
        cell.gradient = (cell.is_frozen() ? Real(0) : gradient) * factor;
      }
      if (Traits::reads_weight) cell.weight = weights[i];
      if (Traits::may_read_visible) cell.visible_weight = visible[i];
      if (Traits::reads_matrix) cell.matrix = fetched_matrix[i];
      room.state.get(i, cell.state);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < arrays; ++k) {
        if (has_bit(Traits::line_arrays, k)) cell.state[k] = lines[k][i];
      }
    };
    const auto keep_terms = [&](int i, const FullCell<Real>& cell) {
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < Traits::sums; ++k) room.terms[k][i] = cell.terms[k];
    };
    const auto compute = [&](const Step& step, const auto& feeds, bool limits_weights,
                             const auto& give_limits) {
      Walk::template each<Real>(n, feeds, offset, [&](int i) {
        FullCell<Real> cell{};
        give_limits(i, cell);
        load(i, cell);
        const Real before = cell.weight;
        Each::apply(step, cell);
        if (Traits::writes_weight) weights[i] = limits_weights ? cell.limited(before) : cell.weight;
        if (Traits::writes_state) room.state.set(i, cell.state);
        if constexpr (Traits::measures) Each::measure(step, cell);
        keep_terms(i, cell);
        if (Traits::writes_matrix) room.workspace[i] = cell.matrix;
        if (Traits::sums_lines) room.workspace[i] = cell.line_term;
      });
    };
    with_known_case<Walk>(work_.step, [&](const Step& known) {
      if (!has_limits) {
        return compute(known, feeds_, false,
                       [group = work_.chunk_weights()](int, FullCell<Real>& cell) {
                         group.give_group_limits(cell);
                       });
      }
      const auto give_limits = [&](int i, FullCell<Real>& cell) {
        cell.step_factor = limits.factors[i];
        cell.lower_bound = limits.lower[i];
        cell.upper_bound = limits.upper[i];
      };
      if constexpr (Walk::is_one_thread) {
        compute(known, work_.with_limits(feeds_), !Traits::applies_limits, give_limits);
      } else {
        compute(known, feeds_, !Traits::applies_limits, give_limits);
      }
    });

    if (has_limits) work_.template check_limits<Walk>(limits, n);
    if constexpr (Traits::writes_state) work_.store_state(walk, fetched, offset, n, room.state);
    if constexpr (Traits::measures) {
      const bool is_coded = work_.template has_coded_moments<Walk>();
      if (is_coded) work_.load_state(fetched, offset, n, room.state);
      if (is_coded || work_.has_random_moments) {  // storing has rounded them
        Walk::each(n, [&](int i) {
          FullCell<Real> cell{};
          cell.step_factor = 1;
          load(i, cell);
          Each::measure(work_.step, cell);
          keep_terms(i, cell);
        });
      }
    }
    // Frozen cells count as 0 in all that depends on more than one cell.
    const auto unfrozen = [&](Real* values) {
      if (has_limits) {
        Walk::each(n, [&](int i) {
          const Real value = values[i];
          values[i] = limits.factors[i] == 0 ? Real(0) : value;
        });
      }
      return values;
    };
    if constexpr (Traits::sums > 0) {
      Traits::add_terms(partial, unfrozen(room.terms[0]),
                        Traits::sums == 2 ? unfrozen(room.terms[1]) : nullptr, n);
    }
    if constexpr (Traits::writes_matrix || Traits::sums_lines)
      Walk::put(workspace_ + offset, n, unfrozen(room.workspace));
    if constexpr (Traits::writes_weight) work_.template store_weights<Walk>(offset, n, weights);
  }

  Work work_;
  Feeds<3 + Traits::count> feeds_;
  Real* workspace_;
  bool reads_visible_ = false;
  StridedNumbers lines_[arrays];
};

/// Takes one chunk of a batch per item.
template <class Form, class Each, class Real, class FixedFormats>
struct SweepKernel {
  using Traits = SweepTraits<Form, Each, Real>;
  static constexpr const char* label =
      Traits::writes_weight ? "FuseStep::Optimizer::update" : "FuseStep::Optimizer::sweep";
  Tables tables;
  std::int64_t first_chunk;
  Workspace workspace;
  StateLead lead;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const std::int64_t index = first_chunk + item;
    const Chunk chunk = tables.chunks[index];
    // A GPU has one kernel for the regular tensors and one for the others.
    if constexpr (!Walk::is_one_thread && Traits::line_arrays == 0) {
      if (tables.all_are_regular == 0 && tables.is_regular(chunk.tensor) == Walk::takes_irregular)
        return;
    }
    if (Traits::evaluates ? !tables.tensors[chunk.tensor].awaits_state
                          : tables.progress[chunk.tensor].updates) {
      sweep(walk, chunk, index);
      if constexpr (Traits::writes_weight && !Traits::evaluates)
        update_average<Real>(walk, tables, index);
    } else if constexpr (Traits::writes_matrix && !Traits::reads_matrix) {
      // The products of its batch should not work on what was left there.
      Real* matrix = part_of_workspace(chunk);
      walk.strips(chunk.count, [&](int offset, int n) {
        Walk::write(matrix + offset, n, [](int) { return Real(0); });
      });
    }
    if constexpr (Traits::reads_gradient) {
      if (tables.zeroes_gradients != 0) zero_gradient<Real>(walk, tables, index);
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void sweep(const Walk& walk, const Chunk& chunk,
                                         std::int64_t index) const {
#if !FUSESTEP_DEVICE_PASS
    if constexpr (IsTuned<Walk> && Traits::has_fast_loops) {
      if (PlainSweep<Form, Each, Real>::template run<Walk>(tables, chunk, index)) return;
    }
#endif
    ChunkSweep<Form, Each, Real, FixedFormats> one(
        tables, chunk, Traits::uses_workspace ? part_of_workspace(chunk) : nullptr, lead);
    one.run(walk, chunk.count, Traits::sums > 0 ? tables.partials_of(index) : nullptr);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real* part_of_workspace(const Chunk& chunk) const {
    const Span<Real> all{static_cast<Real*>(workspace.data), workspace.size};
    return all.part(tables.matrices[chunk.tensor].in_workspace + chunk.begin - workspace.first,
                    chunk.count);
  }
};

}  // namespace fusestep::detail
