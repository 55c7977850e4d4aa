// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/gpu_walk.hpp"
#include "step/tables.hpp"
#include "storage/coded_moments.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <cstring>
#include <type_traits>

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
  Real* loaded[count];  // where a CPU has it: in `scratch`, or in the array itself
  alignas(64) Real scratch[count][Walk::strip];

  // A struct that holds its own address would not stay in a GPU's registers.
  KOKKOS_FORCEINLINE_FUNCTION Real* values(int k) {
    return Walk::is_one_thread ? loaded[k] : scratch[k];
  }
  KOKKOS_FORCEINLINE_FUNCTION void found_at(int k, Real* address) {
    if (Walk::is_one_thread) loaded[k] = address;
  }

  KOKKOS_FORCEINLINE_FUNCTION void get(int i, Real* moments) {
    for (int k = 0; k < count; ++k) moments[k] = values(k)[i];
  }
  KOKKOS_FORCEINLINE_FUNCTION void set(int i, const Real* moments) {
    for (int k = 0; k < count; ++k) values(k)[i] = flush_subnormal(moments[k]);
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
  Numbers moments[moment_count];  ///< from this rank's first element on
  Noise noise;
  std::uint64_t moment_key;
  std::int64_t begin;        ///< in the tensor
  std::int64_t state_begin;  ///< in this rank's moments
  std::int64_t code_groups;
  Real coarse_factor, fine_factor, lower_bound, upper_bound;
  bool is_bounded;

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
    for (int k = 0; k < moment_count; ++k) moments[k] = {tensor.moments[k], tensor.moment_type};
    state_begin = begin - tensor.owned_begin;
    code_groups = tensor.code_groups;
    const auto step = static_cast<std::uint64_t>(progress.steps);
    noise = {.key = scramble(scramble(control.settings.seed ^ tensor.name_hash) + step),
             .placement = tensor.placement};
    moment_key = scramble(noise.key);
    coarse_factor = Real(control.call.coarse_factor);
    fine_factor = Real(control.call.fine_factor);
    lower_bound = Real(group.options.lower_bound);
    upper_bound = Real(group.options.upper_bound);
    is_bounded =
        Kokkos::isfinite(group.options.lower_bound) || Kokkos::isfinite(group.options.upper_bound);
  }

  /// A batch with 8-bit moments is launched with strips of whole groups.
  template <class Walk>
  static constexpr bool can_code = std::is_same_v<Real, float> && Walk::strip % code_group == 0;

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_coded_moments() const {
    return moments[0].type == DataType::int8;
  }

  /// Only a first moment has a sign.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION CodedMoment coded(int k) const {
    return CodedMoment::at(moments[k].data, code_groups, state_begin, k == 0);
  }

  /// The chunk's arrays. One that is missing or not wanted is stood in for by the weights.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Streams<3 + moment_count> streams(
      bool reads_gradient = true) const {
    const Stream visible = weights.visible.stream();
    Streams<3 + moment_count> all{
        {visible, reads_gradient && gradient.data != nullptr ? gradient.stream() : visible,
         weights.behind != nullptr ? Stream{weights.behind, bytes_behind_weight(weights.master)}
                                   : visible}};
    for (int k = 0; k < moment_count; ++k)
      all.arrays[3 + k] = moments[k].from(state_begin).stream();
    return all;
  }

  /// `true_gradient` finishes these.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION const Real* load_gradients(int offset, int n, Real* scratch) const {
    const Real* stored = load_or_zero<Walk>(gradient, offset, n, scratch);
    if (coarse_factor == 1) return stored;
    Walk::each(n, [&](int i) { scratch[i] = stored[i] * coarse_factor; });
    return scratch;
  }

  /// Unscaled and clipped.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real true_gradient(Real loaded) const {
    return loaded * fine_factor;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void load_moments(
      int offset, int n, MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      if constexpr (can_code<Walk>) {
        if (has_coded_moments()) {
          coded(k).template decode<Walk>(offset, n, strips.scratch[k]);
          strips.found_at(k, strips.scratch[k]);
          continue;
        }
      }
      strips.found_at(k, load<Walk>(moments[k], state_begin + offset, n, strips.scratch[k]));
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_moments(
      int offset, int n, MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      if constexpr (can_code<Walk>) {
        if (has_coded_moments()) {
          const auto key = static_cast<std::uint32_t>(moment_key >> (16U * k));
          coded(k).template encode<Walk>(offset, n, strips.values(k),
                                         CodedMoment::noise_at(key, begin + offset));
          continue;
        }
      }
      store<Walk>(moments[k], state_begin + offset, n, strips.values(k));
    }
  }

  /// Clamps them first. NaN passes through.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_weights(int offset, int n, Real* values) const {
    if (is_bounded) {
      Walk::each(n, [&](int i) {
        const Real raised = values[i] < lower_bound ? lower_bound : values[i];
        values[i] = raised > upper_bound ? upper_bound : raised;
      });
    }
    weights.store_update<Walk>(offset, n, values, noise, begin);
  }
};

}  // namespace fusestep::detail
