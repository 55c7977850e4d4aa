// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "chunk_arrays.hpp"

#include <cstdint>
#include <cstring>

namespace fusestep::detail {

/// A CPU thread's sweep over a short chunk of dense arrays that need no conversion, bounds or
/// limits. It reads only what it needs of the tables, since setting up ChunkArrays would take as
/// long as the sweep.
template <class Form, class Each, class Real>
class PlainSweep {
  using Traits = SweepTraits<Form, Each, Real>;
  static constexpr int count = Traits::count;
  static constexpr int room = Traits::room;
  static constexpr int longest = 2048;  // the terms of its sums must fit in the cache

 public:
  /// Returns false, and does nothing, for any other chunk.
  template <class Walk>
  FUSESTEP_FLAT_FUNCTION static bool run(const Tables& tables, const Chunk& chunk,
                                         [[maybe_unused]] std::int64_t index) {
    if (chunk.count > longest) return false;
    constexpr DataType type = data_type_of<Real>();
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const BindingRecord& binding = tables.bindings[chunk.tensor];
    const GroupRecord& group = tables.groups[tensor.group];
    const Call& call = tables.control->call;
    StepOf<Form, Real> step = *tables.step_of<StepOf<Form, Real>>(chunk.tensor);
    const StridedNumbers gradient =
        Traits::reads_gradient
            ? tables.gradient(chunk, tables.progress[chunk.tensor].had_own_gradient)
            : tables.visible_weights(chunk);
    if (tensor.weight_type != type || tensor.moment_type != type || tensor.limits != nullptr ||
        binding.weight_strides != nullptr || gradient.dense_data() == nullptr ||
        group.is_bounded() || call.coarse_factor != 1 || gradient_decay_of<Real>(step) != 0 ||
        !assume_common_case(step)) {
      return false;
    }
    Arrays arrays{static_cast<const Real*>(gradient.dense_data()),
                  static_cast<Real*>(binding.weight) + chunk.begin,
                  {}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) arrays.state[k] = tables.part_of<Real>(tensor.arrays[k], chunk);
    alignas(64) Terms terms;
    sweep<Walk>(step, Real(group.maximizes != 0 ? -call.fine_factor : call.fine_factor), arrays,
                chunk.count, terms);
    if constexpr (Traits::sums > 0) {
      typename Walk::PartialSum partial[Traits::sums];
      Traits::add_terms(partial, terms[0], terms[1], chunk.count);
      for (int k = 0; k < Traits::sums; ++k) tables.partials_of(index)[k] = partial[k].total();
    }
    return true;
  }

 private:
  using Terms = Real[2][Traits::sums > 0 ? longest : 1];

  struct Arrays {
    const Real* gradient;
    Real* weight;
    Real* state[room];
  };

  template <class Walk>
  FUSESTEP_FLAT_FUNCTION static void sweep(const StepOf<Form, Real>& step, Real factor,
                                           const Arrays& arrays, int size, Terms& terms) {
    constexpr int written = Traits::writes_state ? count : 0;
    const auto apply_into = [&](const Arrays& target, int to, int from) {
      FullCell<Real> cell{};
      cell.gradient = arrays.gradient[from] * factor;
      cell.weight = cell.visible_weight = arrays.weight[from];
      cell.step_factor = 1;
      cell.upper_bound = Kokkos::Experimental::infinity_v<Real>;
      cell.lower_bound = -cell.upper_bound;
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) cell.state[k] = arrays.state[k][from];
      Each::apply(step, cell);
      if (Traits::writes_weight) target.weight[to] = cell.weight;
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < written; ++k) {
        target.state[k][to] = cell.state[k] =
            kept_in_state(cell.state[k], has_bit(signed_arrays<Form>, k));
      }
      if constexpr (Traits::measures) Each::measure(step, cell);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < Traits::sums; ++k) terms[k][from] = cell.terms[k];
    };
    constexpr int line = 64 / sizeof(Real);
    if (size < line) return Walk::each(size, [&](int i) { apply_into(arrays, i, i); });

    // The last cache line's worth of elements may overlap the one before, so it is computed before
    // that, from the old values, and stored last. A loop over a tail of any length would be
    // mispredicted several times.
    Real last[1 + room][line];
    Arrays aside{nullptr, last[0], {}};
    Feeds<2 + count> feeds{{{arrays.gradient, sizeof(Real)}, {arrays.weight, sizeof(Real)}}};
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      aside.state[k] = last[1 + k];
      feeds.arrays[2 + k] = {arrays.state[k], sizeof(Real)};
    }
    const auto apply_line = [&](int start) {
      Walk::prefetch_ahead(feeds, start);
      Walk::template each_of<line>([&](int i) { apply_into(arrays, start + i, start + i); });
    };
    const int tail = size - line;
    int start = 0;
    for (; start + line < tail; start += line) apply_line(start);
    Walk::template each_of<line>([&](int i) { apply_into(aside, i, tail + i); });
    if (start < tail) apply_line(start);
    // The next tensor mostly follows after a header of a few lines.
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < 4; ++k) Walk::prefetch_ahead(feeds, tail + k * line);
    if (Traits::writes_weight) std::memcpy(arrays.weight + tail, last[0], sizeof(last[0]));
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < written; ++k)
      std::memcpy(arrays.state[k] + tail, last[1 + k], sizeof(last[0]));
  }
};

}  // namespace fusestep::detail
