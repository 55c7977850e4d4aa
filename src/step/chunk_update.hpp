// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/gpu_walk.hpp"
#include "step/tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <cstring>

namespace fusestep::detail {

template <class Settings>
KOKKOS_FORCEINLINE_FUNCTION Settings settings_of(const GroupRecord& group) {
  Settings settings;
  memcpy(static_cast<void*>(&settings), &group.settings, sizeof(Settings));
  return settings;
}

/// A strip of each of a rule's moments.
template <class Walk, class Real, int count>
struct MomentStrips {
  Real* values[count];
  alignas(64) Real scratch[count][Walk::strip];

  KOKKOS_FORCEINLINE_FUNCTION void get(int i, Real* moments) const {
    for (int k = 0; k < count; ++k) moments[k] = values[k][i];
  }
  KOKKOS_FORCEINLINE_FUNCTION void set(int i, const Real* moments) const {
    for (int k = 0; k < count; ++k) values[k][i] = flush_subnormal(moments[k]);
  }
};

/// All that a rule's kernels need for one chunk, read from the tables once.
template <class Rule, class Real>
struct ChunkUpdate {
  static constexpr int moment_count = Rule::moment_count;

  typename Rule::Settings settings;  ///< with this step's rate and this tensor's decay
  Corrections corrections;
  Numbers gradient;
  Weights weights;
  Numbers moments[moment_count];
  Noise noise;
  std::int64_t begin;
  Real coarse_factor, fine_factor, lower_bound, upper_bound;

  KOKKOS_FORCEINLINE_FUNCTION ChunkUpdate(const Tables& tables, const Chunk& chunk)
      : weights(tables.weights(chunk)), begin(chunk.begin) {
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const Progress& progress = tables.progress[chunk.tensor];
    const GroupRecord& group = tables.groups[tensor.group];
    const Control& control = *tables.control;

    settings = settings_of<typename Rule::Settings>(group);
    settings.lr = progress.lr;
    if (!tensor.decays) settings.weight_decay = 0;
    corrections = progress.corrections;
    gradient = tables.gradient(chunk, progress.had_own_gradient);
    for (int k = 0; k < moment_count; ++k) {
      moments[k] = Numbers{tensor.moments[k], tensor.moment_type}.from(begin - tensor.owned_begin);
    }
    const auto step = static_cast<std::uint64_t>(progress.steps);
    noise = {.key = scramble(scramble(control.settings.seed ^ tensor.name_hash) + step),
             .placement = tensor.placement};
    coarse_factor = Real(control.call.coarse_factor);
    fine_factor = Real(control.call.fine_factor);
    lower_bound = Real(group.options.lower_bound);
    upper_bound = Real(group.options.upper_bound);
  }

  /// Unscaled and clipped.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real true_gradient(Real stored) const {
    return stored * coarse_factor * fine_factor;
  }

  /// NaN passes through.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real bounded(Real weight) const {
    const Real raised = weight < lower_bound ? lower_bound : weight;
    return raised > upper_bound ? upper_bound : raised;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void load_moments(
      int offset, int n, MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      strips.values[k] = load<Walk>(moments[k], offset, n, strips.scratch[k]);
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_moments(
      int offset, int n, const MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) store<Walk>(moments[k], offset, n, strips.values[k]);
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_weights(int offset, int n, const Real* values) const {
    weights.store_update<Walk>(offset, n, values, noise, begin);
  }
};

}  // namespace fusestep::detail
