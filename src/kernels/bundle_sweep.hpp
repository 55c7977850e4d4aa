// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/bundles.hpp"
#include "bundle_formats.hpp"
#include "chunk_arrays.hpp"

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

#if FUSESTEP_HAS_BUNDLES

/// Takes a CPU thread through consecutive bundles of narrow numbers. A bundle stays in registers
/// from its load, through the rule, to its store.
template <class Work, class Walk, class Formats>
class BundleSweep {
  using Format = Bundles<Walk::vector_bytes>;
  using Wide = typename Format::Wide;
  using Narrow = typename Format::Narrow;
  static constexpr int count = Work::count;
  static constexpr int room = Work::room;
  static constexpr int length = Format::length;
  static constexpr int half = Format::half;

 public:
  /// Both halves of a bundle of one array.
  using Bundle = Wide[2];

  struct Values {
    Bundle gradient, weight, visible, terms[2], state[room];

    /// Calls `body(cell)` for each element. The compiler drops the arrays that are not used.
    template <class Body>
    FUSESTEP_FLAT_FUNCTION void each(const Body& body) {
      float gradients[length];
      float weights[length];
      float visibles[length];
      float summed[2][length];
      float arrays[room][length];
      Format::spill(gradients, gradient);
      Format::spill(weights, weight);
      Format::spill(visibles, visible);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) Format::spill(arrays[k], state[k]);
      Walk::template each_of<length>([&](int i) {
        FullCell<float> cell{};
        cell.gradient = gradients[i];
        cell.weight = weights[i];
        cell.visible_weight = visibles[i];
        FUSESTEP_UNROLL_STATE
        for (int k = 0; k < count; ++k) cell.state[k] = arrays[k][i];
        body(cell);
        gradients[i] = cell.gradient;
        weights[i] = cell.weight;
        summed[0][i] = cell.terms[0];
        summed[1][i] = cell.terms[1];
        FUSESTEP_UNROLL_STATE
        for (int k = 0; k < count; ++k) arrays[k][i] = cell.state[k];
      });
      Format::fill(gradient, gradients);
      Format::fill(weight, weights);
      Format::fill(terms[0], summed[0]);
      Format::fill(terms[1], summed[1]);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) Format::fill(state[k], arrays[k]);
    }
  };

  /// For the bundles from `offset` on, which must be stored in their order.
  KOKKOS_FORCEINLINE_FUNCTION BundleSweep(const Work& work, Formats formats, int offset)
      : work_(work), formats_(formats) {
    if (!assume_common_case(work_.step)) __builtin_unreachable();  // see `suits_bundles`
    const std::uint32_t place = work.noise.keyed_place(offset);
    weight_noise_ = Format::wide_sequence(place * Noise::weight_stride, Noise::weight_stride);
    moment_noise_ = Format::narrow_sequence(Noise::moment_bits(place), Noise::moment_stride);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION const Work& work() const { return work_; }

  KOKKOS_FORCEINLINE_FUNCTION void load_gradient(Values& values, int index) const {
    const bool is_wide = work_.gradient.type() == DataType::float32;
    load({work_.gradient.dense_data(), is_wide ? DataType::float32 : formats_.weights}, index,
         values.gradient);
  }

  /// Loads the weights that the caller sees, and ignores any masters.
  KOKKOS_FORCEINLINE_FUNCTION void load_visible_weights(Bundle& weights, int index) const {
    load(visible(), index, weights);
  }

  FUSESTEP_FLAT_FUNCTION void load_weights(Values& values, int index) const {
    const Weights& weights = work_.weights;
    if (master_bytes(formats_.master) == 0) return load_visible_weights(values.weight, index);
    const std::uint16_t* bits = ask_ahead(visible().template at<std::uint16_t>(index));
    if (formats_.master == Master::remainder) {
      const std::int16_t* remainders = ask_ahead(weights.remainders() + index);
      return both_halves([&](int part) {
        const auto upper = Format::template load<Narrow>(bits + part * half);
        auto lower = Format::template load<Narrow>(remainders + part * half);
        if (weights.follows_visible) lower = Format::without_stale(lower, upper);
        values.weight[part] = Format::join_remainders(upper, lower);
      });
    }
    load({weights.master_data, DataType::float32}, index, values.weight);
    if (!weights.follows_visible) return;
    std::uint16_t rounded[length];
    Bundle edited;
    round_weights(values.weight, rounded);
    load(visible(), index, edited);
    both_halves([&](int part) {
      values.weight[part] = Format::where_equal(
          Format::template load<Narrow>(rounded + part * half),
          Format::template load<Narrow>(bits + part * half), values.weight[part], edited[part]);
    });
  }

  FUSESTEP_FLAT_FUNCTION void load_state(Values& values, int index) const {
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      if (type_of_state(k) == DataType::int8) {
        ask_ahead(work_.coded(k).codes + index);
        Format::decode(work_.coded(k), index, values.state[k]);
      } else {
        const bool is_wide = type_of_state(k) == DataType::float32;
        load({work_.state[k].data, is_wide ? DataType::float32 : DataType::bfloat16}, index,
             values.state[k]);
      }
    }
  }

  FUSESTEP_FLAT_FUNCTION void store_state(const Values& values, int index) {
    constexpr auto half_stride = static_cast<std::uint16_t>(half * Noise::moment_stride);
    const Narrow nudges[2]{moment_noise_, moment_noise_ + half_stride};
    moment_noise_ = nudges[1] + half_stride;
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      const Bundle& bundle = values.state[k];
      if (type_of_state(k) == DataType::float32) {
        const Bundle kept{Format::kept_in_state(bundle[0], Work::is_signed(k)),
                          Format::kept_in_state(bundle[1], Work::is_signed(k))};
        copy(kept, work_.state[k].template at<float>(index));
      } else if (type_of_state(k) == DataType::int8) {
        const Narrow rounded[2]{Format::round_for_code(bundle[0], nudges[0], Work::is_signed(k)),
                                Format::round_for_code(bundle[1], nudges[1], Work::is_signed(k))};
        Format::encode(work_.coded(k), index, rounded);
      } else {
        both_halves([&](int part) {
          Format::store(work_.state[k].template at<std::uint16_t>(index + part * half),
                        Format::round_moment(bundle[part], nudges[part], Work::is_signed(k)));
        });
      }
    }
  }

  /// Applies the bounds first.
  FUSESTEP_FLAT_FUNCTION void store_weights(Values& values, int index) {
    if (!Work::applies_limits && work_.is_bounded) [[unlikely]] {
      values.each([&](Cell<float>& cell) { cell.weight = work_.within_group_bounds(cell.weight); });
    }
    const Bundle& bundle = values.weight;
    if (formats_.weights == DataType::float32)
      return copy(bundle, visible().template at<float>(index));
    auto* bits = visible().template at<std::uint16_t>(index);
    if (formats_.master == Master::remainder) {
      both_halves([&](int part) {
        const Narrow remainders = Format::lower_halves(bundle[part]);
        Format::store(work_.weights.remainders() + index + part * half, remainders);
        Format::store(bits + part * half, Format::round_for(remainders, bundle[part]));
      });
    } else if (formats_.master == Master::stochastic_rounding) {
      both_halves([&](int part) {
        Wide noise = next(weight_noise_, Noise::weight_stride);
        work_.noise.mix(noise.first);
        work_.noise.mix(noise.second);
        Format::store(bits + part * half,
                      Format::round_with(bundle[part], Format::upper_halves(noise)));
      });
    } else {
      if (formats_.master == Master::float32) copy(bundle, work_.weights.masters() + index);
      round_weights(bundle, bits);
    }
  }

  /// Stores a bundle as floats, in the order of its elements.
  FUSESTEP_FLAT_FUNCTION static void copy(const Bundle& bundle, float* target) {
    both_halves([&](int part) { Format::store_float32(target + part * half, bundle[part]); });
  }

 private:
  template <class Body>
  FUSESTEP_FLAT_FUNCTION static void both_halves(const Body& body) {
    body(0);
    body(1);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers visible() const {
    return {work_.weights.visible.dense_data(), formats_.weights};
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION DataType type_of_state(int k) const {
    return Work::is_moment(k) ? formats_.moments : DataType::float32;
  }

  /// Prefetches as much as a bundle takes, further on in its array.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* ask_ahead(T* bundle) {
    constexpr int line = 64;
    FUSESTEP_UNROLL_STATE
    for (int done = 0; done < length * int{sizeof(T)}; done += line) {
      prefetch<Cache::first_level>(bundle, Walk::bundles_ahead * int{sizeof(T)} + done);
    }
    return bundle;
  }

  FUSESTEP_FLAT_FUNCTION static void load(Numbers array, int index, Bundle& bundle) {
    if (array.type == DataType::float32) {
      const float* floats = ask_ahead(array.at<float>(index));
      return both_halves(
          [&](int part) { bundle[part] = Format::load_float32(floats + part * half); });
    }
    const std::uint16_t* bits = ask_ahead(array.at<std::uint16_t>(index));
    if (array.type == DataType::float16) {
      return both_halves(
          [&](int part) { bundle[part] = Format::load_float16(bits + part * half); });
    }
    both_halves([&](int part) {
      bundle[part] = Format::join(Format::template load<Narrow>(bits + part * half));
    });
  }

  FUSESTEP_FLAT_FUNCTION void round_weights(const Bundle& bundle, std::uint16_t* target) const {
    if (formats_.weights == DataType::float16) {
      return both_halves(
          [&](int part) { Format::store_float16(target + part * half, bundle[part]); });
    }
    both_halves([&](int part) {
      Format::store(target + part * half, Format::round_to_even(bundle[part]));
    });
  }

  /// The noise of the next half of a bundle.
  KOKKOS_FORCEINLINE_FUNCTION static Wide next(Wide& noise, std::uint32_t stride) {
    const Wide present = noise;
    noise = {present.first + half * stride, present.second + half * stride};
    return present;
  }

  Work work_;  // a copy, which no store can alias
  Formats formats_;
  Wide weight_noise_;
  Narrow moment_noise_;
};

/// Whether this chunk can be updated in bundles. Rare cases use the strips of ChunkArrays. So do
/// chunks of fp32 weights and moments, which need no conversion and already take a single loop
/// there.
template <class Work>
KOKKOS_FORCEINLINE_FUNCTION bool suits_bundles(const Work& work) {
  if (work.weights.visible.type() == DataType::float32 && work.moment_type == DataType::float32) {
    return false;
  }
  if (auto step = work.step; !assume_common_case(step)) return false;
  const bool has_plain_gradient = work.gradient.exists() && work.coarse_factor == 1;
  const bool rounds_to_nearest = is_16_bit_float(work.moment_type) && !work.has_random_moments;
  return (has_plain_gradient || !Work::reads_gradient) && !rounds_to_nearest &&
         work.limits == nullptr && !work.noise.is_irregular();
}

template <class Walk, class Work, class Formats, class Body>
void loop_over_bundles(const Work& work, Formats formats, int begin, int end, const Body& body) {
  Walk::Compiled::run([&, formats, begin, end] {
    BundleSweep<Work, Walk, Formats> bundles(work, formats, begin);
    const Body own = body;  // a copy, which no store can alias
    for (int index = begin, last = end; index < last; index += Walk::vector_bytes)
      own(bundles, index);
  });
}

template <class Walk, class... Fixed, class Work, class Body>
bool loop_if_fixed(FormatList<Fixed...> /*all*/, [[maybe_unused]] const Work& work,
                   [[maybe_unused]] BundleFormats formats, [[maybe_unused]] int begin,
                   [[maybe_unused]] int end, [[maybe_unused]] const Body& body) {
  return (
      (Fixed::are(formats) && (loop_over_bundles<Walk>(work, Fixed{}, begin, end, body), true)) ||
      ...);
}

#endif

template <class Walk>
concept HasBundles = Walk::has_bundles;

/// If the chunk suits bundles, calls `body(bundles, index)` for each whole bundle among the `n`
/// elements at `offset`. It then advances `offset` and reduces `n` by the elements that it has
/// taken.
template <class Walk, class FixedFormats, class Form, class Each, class Real, class Body>
FUSESTEP_FLAT_FUNCTION void take_bundles([[maybe_unused]] const ChunkArrays<Form, Each, Real>& work,
                                         [[maybe_unused]] int& offset, [[maybe_unused]] int& n,
                                         [[maybe_unused]] const Body& body) {
#if FUSESTEP_HAS_BUNDLES
  if constexpr (HasBundles<Walk> && std::is_same_v<Real, float>) {
    if (n < Walk::vector_bytes || !suits_bundles(work)) return;
    const int begin = offset;
    offset += n & -Walk::vector_bytes;
    n -= offset - begin;
    const ChunkArrays<Form, Each, Real> copy = work;  // so that the caller's can stay in registers
    const BundleFormats formats{work.weights.visible.type(), work.weights.master, work.moment_type};
    if constexpr (Walk::has_fixed_bundle_formats) {
      if (loop_if_fixed<Walk>(FixedFormats{}, copy, formats, begin, offset, body)) return;
    }
    loop_over_bundles<Walk>(copy, formats, begin, offset, body);
  }
#endif
}

}  // namespace fusestep::detail
