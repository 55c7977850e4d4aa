// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plain_update.hpp"
#include "rule_kernels.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

/// The whole update of an element-wise rule, in one pass.
template <class Rule, class Real>
struct UpdateKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Optimizer::update";
  /// With four teams on gfx90a, a rule with two arrays of state would spill registers.
  static constexpr int lean_states = backend::kind == backend::Kind::hip ? 1 : 2;
  static constexpr int resident_teams = state_count<Rule> <= lean_states ? 4
                                        : state_count<Rule> <= 3         ? 3
                                                                         : 2;

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const ChunkWalk& chunk_walk,
                                              std::int64_t item) const {
    const Tables& all = this->tables;
    const std::int64_t index = this->first_chunk + item;
    const Chunk chunk = all.chunks[index];
    if (all.progress[chunk.tensor].updates) {
      update_chunk(chunk_walk, chunk);
      update_average<Real>(chunk_walk, all, index);
    }
    if (all.zeroes_gradients != 0) zero_gradient<Real>(chunk_walk, all, index);
  }

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void update_chunk(const ChunkWalk& chunk_walk,
                                                const Chunk& chunk) const {
#if !FUSESTEP_DEVICE_PASS
    if constexpr (IsTuned<ChunkWalk>) {
      if (PlainUpdate<Rule, Real>::template run<ChunkWalk>(this->tables, chunk)) return;
    }
#endif
    ChunkUpdate<Rule, Real> work(this->tables, chunk);
    const StepOf<Rule, Real> step = work.step;
    auto streams = work.streams();

    const auto update = [&]<class Walk>(const Walk& walk, int offset, int n) {
      auto fetched = work.template fetch<Walk>(offset, n);
      StateStrips<Walk, Real, Rule> strips;
      alignas(64) Real scratch[2][Walk::strip];
      work.load_state(fetched, offset, n, strips);
      Real* weights = work.load_weights(fetched.weights, offset, n, scratch[0]);
      const Real* gradients = work.load_gradients(fetched, offset, n, scratch[1]);
      Real factor = work.fine_factor;
      // A loop of its own, so that a rule without such a decay has a shorter chain of operations.
      if (const Real decay = gradient_decay_of<Real>(step); decay != 0) {
        Walk::each(n, [&](int i) {
          scratch[1][i] = gradients[i] * factor + decay * finite_part(weights[i]);
        });
        gradients = work.without_frozen(fetched, scratch[1], offset, n, scratch[1]);
        factor = 1;
      }
      with_known_floor<Walk>(step, [&](const StepOf<Rule, Real>& known) {
        Walk::template each<Real>(n, streams, offset, [&](int i) {
          Real state[state_room<Rule>];
          strips.get(i, state);
          weights[i] = updated_weight<Rule>(known, gradients[i] * factor, weights[i], state);
          strips.set(i, state);
        });
      });
      work.store_state(walk, fetched, offset, n, strips);
      work.template store_weights<Walk>(offset, n, weights);
    };
    const auto in_rows = [&](int& offset, int& n) {
      take_rows<ChunkWalk>(work, offset, n, UpdateRow{});
    };
    work.template strips<true>(chunk_walk, chunk.count, streams, in_rows, update);
  }

  struct UpdateRow {
    template <class Rows>
    FUSESTEP_FLAT_FUNCTION void operator()(Rows& rows, int index) const {
      const ChunkUpdate<Rule, Real>& work = rows.work();
      typename Rows::Values values{};
      rows.load_gradient(values, index);
      rows.load_weights(values, index);
      rows.load_state(values, index);
      values.each([&](Real& gradient, Real, auto&) { gradient = work.true_gradient(gradient); });
      if (const Real decay = gradient_decay_of<Real>(work.step); decay != 0) [[unlikely]] {
        values.each(
            [&](Real& gradient, Real weight, auto&) { gradient += decay * finite_part(weight); });
      }
      values.each([&](Real gradient, Real& weight, auto& state) {
        weight = updated_weight<Rule>(work.step, gradient, weight, state);
      });
      rows.store_state(values, index);
      rows.store_weights(values, index);
    }
  };
};

template <class Rule>
const RuleKind* element_wise_kind() {
  if constexpr (is_element_wise_rule<Rule>()) {
    static const RuleKind kind = kind_with<Rule>(nullptr, &launch_over_batch<UpdateKernel, Rule>);
    return &kind;
  } else {
    return nullptr;  // a static_assert has already reported the mistake
  }
}

}  // namespace fusestep::detail
