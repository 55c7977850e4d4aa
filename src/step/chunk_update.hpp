// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/gpu_walk.hpp"
#include "step/tables.hpp"
#include "storage/coded_moments.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

template <class Settings>
KOKKOS_FORCEINLINE_FUNCTION Settings settings_of(const GroupRecord& group) {
  // The bytes are a copy of such a struct. A GPU's memcpy would read them one at a time.
  return *reinterpret_cast<const Settings*>(&group.settings);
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
  Numbers moments[moment_count];           ///< from the chunk's start
  std::uint8_t* code_bases[moment_count];  ///< likewise, of 8-bit moments
  std::uint32_t code_noise[moment_count];
  Noise noise;
  Real coarse_factor, fine_factor, lower_bound, upper_bound;
  bool is_bounded;

  KOKKOS_FORCEINLINE_FUNCTION ChunkUpdate(const Tables& tables, const Chunk& chunk)
      : weights(tables.weights(chunk)) {
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const Progress& progress = tables.progress[chunk.tensor];
    const GroupRecord& group = tables.groups[tensor.group];
    const Control& control = *tables.control;

    settings = settings_of<typename Rule::Settings>(group);
    settings.lr = progress.lr;
    if (!tensor.decays) settings.weight_decay = 0;
    corrections = progress.corrections;
    gradient = tables.gradient(chunk, progress.had_own_gradient);
    const auto step = static_cast<std::uint64_t>(progress.steps);
    const std::uint64_t key = scramble(scramble(control.settings.seed ^ tensor.name_hash) + step);
    noise = Noise(key, tensor.placement, chunk.begin);
    const std::int64_t in_shard = chunk.begin - tensor.owned_begin;
    for (int k = 0; k < moment_count; ++k) {
      moments[k] = Numbers{tensor.moments[k], tensor.moment_type}.from(in_shard);
      code_bases[k] =
          CodedMoment::at(tensor.moments[k], tensor.code_groups, in_shard, k == 0).bases;
      code_noise[k] = CodedMoment::noise_at(static_cast<std::uint32_t>(scramble(key) >> (16U * k)),
                                            chunk.begin);
    }
    coarse_factor = Real(control.call.coarse_factor);
    fine_factor = Real(control.call.fine_factor);
    lower_bound = Real(group.options.lower_bound);
    upper_bound = Real(group.options.upper_bound);
    is_bounded =
        Kokkos::isfinite(group.options.lower_bound) || Kokkos::isfinite(group.options.upper_bound);
  }

  /// On a GPU, only a batch with 8-bit moments is launched with spans of whole groups.
  template <class Walk>
  static constexpr bool can_code = std::is_same_v<Real, float> && Walk::span % code_group == 0;

  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool has_coded_moments() const {
    return can_code<Walk> && (!Walk::is_one_thread || moments[0].type == DataType::int8);
  }

  /// Only a first moment has a sign.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION CodedMoment coded(int k) const {
    return {moments[k].template at<std::uint8_t>(0), code_bases[k], k == 0};
  }

  /// The chunk's arrays. One that is missing or not wanted is stood in for by the weights.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Streams<3 + moment_count> streams(
      bool reads_gradient = true) const {
    const Stream visible = weights.visible.stream();
    Streams<3 + moment_count> all{{visible,
                                   reads_gradient ? gradient_or_weights().stream() : visible,
                                   weights.behind_stream()}};
    for (int k = 0; k < moment_count; ++k) all.arrays[3 + k] = moments[k].stream();
    return all;
  }

  /// Reading the weights in place of a missing gradient saves a GPU a branch between its loads.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers gradient_or_weights() const {
    return gradient.data != nullptr ? gradient : weights.visible;
  }

  /// A strip of each array, on its way from memory.
  template <class Walk>
  struct Fetched {
    using Moment = std::conditional_t<can_code<Walk> && !Walk::is_one_thread,
                                      CodedMoment::Fetched<Walk>, Pack<Walk, Real>>;
    Moment moments[moment_count];
    Weights::Fetched<Walk, Real> weights;
    Pack<Walk, Real> gradient;
  };

  /// Starts every load of a strip. A GPU would otherwise wait for each before it asks for the next.
  template <class Walk>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk> fetch(int offset, int n,
                                                                bool reads_gradient = true) const {
    Fetched<Walk> fetched{};
    if (reads_gradient)
      fetched.gradient = detail::fetch<Walk, Real>(gradient_or_weights(), offset, n);
    fetched.weights = weights.fetch<Walk, Real>(offset, n);
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      if constexpr (can_code<Walk> && !Walk::is_one_thread) {
        fetched.moments[k] = coded(k).template fetch<Walk>(offset, n);
      } else if (!has_coded_moments<Walk>()) {
        fetched.moments[k] = detail::fetch<Walk, Real>(moments[k], offset, n);
      }
    }
    if constexpr (Walk::span > Walk::strip) backend::end_loads();
    return fetched;
  }

  /// `true_gradient` finishes these.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION const Real* load_gradients(const Fetched<Walk>& fetched, int n,
                                                         Real* scratch) const {
    const bool is_present = gradient.data != nullptr;
    const Real* stored = widen<Walk>(gradient_or_weights().type, fetched.gradient, n, scratch);
    if (Walk::is_one_thread && is_present && coarse_factor == 1) return stored;
    Walk::each(n, [&](int i) { scratch[i] = is_present ? stored[i] * coarse_factor : Real(0); });
    return scratch;
  }

  /// Unscaled and clipped.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real true_gradient(Real loaded) const {
    return loaded * fine_factor;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void load_moments(
      const Fetched<Walk>& fetched, [[maybe_unused]] int offset, [[maybe_unused]] int n,
      MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      if constexpr (can_code<Walk> && !Walk::is_one_thread) {
        coded(k).decode_part(fetched.moments[k], strips.scratch[k]);
      } else {
        if constexpr (can_code<Walk>) {
          if (has_coded_moments<Walk>()) {
            coded(k).template decode<Walk>(offset, n, strips.scratch[k]);
            strips.found_at(k, strips.scratch[k]);
            continue;
          }
        }
        strips.found_at(k, widen<Walk>(moments[k].type, fetched.moments[k], n, strips.scratch[k]));
      }
    }
  }

  /// With 8-bit moments, `load_moments` can then give their rounded values.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void store_moments(
      [[maybe_unused]] const Walk& walk, [[maybe_unused]] Fetched<Walk>& fetched, int offset, int n,
      MomentStrips<Walk, Real, moment_count>& strips) const {
    FUSESTEP_UNROLL
    for (int k = 0; k < moment_count; ++k) {
      if constexpr (can_code<Walk>) {
        if (has_coded_moments<Walk>()) {
          const std::uint32_t first_noise = CodedMoment::noise_at(code_noise[k], offset);
          if constexpr (Walk::is_one_thread) {
            coded(k).template encode<Walk>(offset, n, strips.values(k), first_noise);
          } else {
            fetched.moments[k] =
                coded(k).encode_part(walk, offset, n, strips.values(k), first_noise);
          }
          continue;
        }
      }
      store<Walk>(moments[k], offset, n, strips.values(k));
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
    weights.store_update<Walk>(offset, n, values, noise);
  }
};

}  // namespace fusestep::detail
