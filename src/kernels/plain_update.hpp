// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "chunk_update.hpp"

#include <cstdint>
#include <cstring>

namespace fusestep::detail {

/// A CPU thread's update of a short chunk of dense arrays that need no conversion, bounds or
/// limits. It reads only what it needs of the tables, since setting up a ChunkUpdate would take as
/// long as the update.
template <class Rule, class Real>
class PlainUpdate {
  static constexpr int count = state_count<Rule>;
  static constexpr int room = state_room<Rule>;

 public:
  /// Returns false, and does nothing, for any other chunk.
  template <class Walk>
  FUSESTEP_FLAT_FUNCTION static bool run(const Tables& tables, const Chunk& chunk) {
    constexpr int longest = 2048;  // a longer chunk would wait for memory at its last line
    if (chunk.count > longest) return false;
    constexpr DataType type = data_type_of<Real>();
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const BindingRecord& binding = tables.bindings[chunk.tensor];
    const GroupRecord& group = tables.groups[tensor.group];
    const Call& call = tables.control->call;
    StepOf<Rule, Real> step = *tables.step_of<StepOf<Rule, Real>>(chunk.tensor);
    const StridedNumbers gradient =
        tables.gradient(chunk, tables.progress[chunk.tensor].had_own_gradient);
    if (tensor.weight_type != type || tensor.moment_type != type || tensor.limits != nullptr ||
        binding.weight_strides != nullptr || gradient.dense_data() == nullptr ||
        group.options.is_bounded() || call.coarse_factor != 1 ||
        gradient_decay_of<Real>(step) != 0 || !drop_floor(step)) {
      return false;
    }
    Arrays arrays{static_cast<const Real*>(gradient.dense_data()),
                  static_cast<Real*>(binding.weight) + chunk.begin,
                  {}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) arrays.state[k] = tables.part_of<Real>(tensor.state[k], chunk);
    update<Walk>(step, Real(group.maximizes != 0 ? -call.fine_factor : call.fine_factor), arrays,
                 chunk.count);
    return true;
  }

 private:
  struct Arrays {
    const Real* gradient;
    Real* weight;
    Real* state[room];
  };

  template <class Walk>
  FUSESTEP_FLAT_FUNCTION static void update(const StepOf<Rule, Real>& step, Real factor,
                                            const Arrays& arrays, int size) {
    const auto update_into = [&](const Arrays& target, int to, int from) {
      Real state[room];
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) state[k] = arrays.state[k][from];
      target.weight[to] =
          updated_weight<Rule>(step, arrays.gradient[from] * factor, arrays.weight[from], state);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) {
        target.state[k][to] = kept_in_state(state[k], has_bit(signed_arrays<Rule>, k));
      }
    };
    constexpr int line = 64 / sizeof(Real);
    if (size < line) return Walk::each(size, [&](int i) { update_into(arrays, i, i); });

    // The last cache line's worth of elements may overlap the one before, so it is computed first,
    // from the old values, and stored last. A loop over a tail of any length would be mispredicted
    // several times.
    Real last[1 + room][line];
    Arrays aside{nullptr, last[0], {}};
    Streams<2 + count> streams{{{arrays.gradient, sizeof(Real)}, {arrays.weight, sizeof(Real)}}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      aside.state[k] = last[1 + k];
      streams.arrays[2 + k] = {arrays.state[k], sizeof(Real)};
    }
    const int tail = size - line;
    Walk::template each_of<line>([&](int i) { update_into(aside, i, tail + i); });
    for (int start = 0; start < tail; start += line) {
      streams.template prefetch_at<Walk::cache>(start + Walk::ahead);
      Walk::template each_of<line>([&](int i) { update_into(arrays, start + i, start + i); });
    }
    streams.template prefetch_at<Walk::cache>(tail + Walk::ahead);
    std::memcpy(arrays.weight + tail, last[0], sizeof(last[0]));
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k)
      std::memcpy(arrays.state[k] + tail, last[1 + k], sizeof(last[0]));
  }
};

}  // namespace fusestep::detail
