// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/rows.hpp"
#include "chunk_update.hpp"
#include "row_formats.hpp"

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

#if FUSESTEP_HAS_ROWS

/// Takes a CPU thread through consecutive rows of narrow numbers. A row stays in registers from its
/// load, through the rule, to its store.
template <class Rule, class Walk, class Formats>
class RowUpdate {
  using Work = ChunkUpdate<Rule, float>;
  using Format = Rows<Walk::vector_bytes>;
  using Wide = typename Format::Wide;
  using Narrow = typename Format::Narrow;
  static constexpr int count = state_count<Rule>;
  static constexpr int room = state_room<Rule>;
  static constexpr int length = Format::length;
  static constexpr int half = Format::half;

 public:
  /// Both halves of a row of one array.
  using Row = Wide[2];

  struct Values {
    Row gradient, weight, state[room];

    /// Calls `body(gradient, weight, state)` for each element. It may change all three.
    template <class Body>
    FUSESTEP_FLAT_FUNCTION void each(const Body& body) {
      float gradients[length];
      float weights[length];
      float arrays[room][length];
      Format::spill(gradients, gradient);
      Format::spill(weights, weight);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) Format::spill(arrays[k], state[k]);
      Walk::template each_of<length>([&](int i) {
        float element[room];
        FUSESTEP_UNROLL_STATE
        for (int k = 0; k < count; ++k) element[k] = arrays[k][i];
        body(gradients[i], weights[i], element);
        FUSESTEP_UNROLL_STATE
        for (int k = 0; k < count; ++k) arrays[k][i] = element[k];
      });
      Format::fill(gradient, gradients);
      Format::fill(weight, weights);
      FUSESTEP_UNROLL_STATE
      for (int k = 0; k < count; ++k) Format::fill(state[k], arrays[k]);
    }
  };

  /// For the rows from `offset` on, which must be stored in their order.
  KOKKOS_FORCEINLINE_FUNCTION RowUpdate(const Work& work, Formats formats, int offset)
      : work_(work), formats_(formats) {
    if (!drop_floor(work_.step)) __builtin_unreachable();  // see `suits_rows`
    const std::uint32_t place = work.noise.keyed_place(offset);
    weight_noise_ = Format::wide_sequence(place * Noise::weight_stride, Noise::weight_stride);
    moment_noise_ = Format::narrow_sequence(Noise::moment_bits(place), Noise::moment_stride);
    FUSESTEP_UNROLL_STATE
    for (int k = 0; k < count; ++k) {
      code_noise_[k] = Format::wide_sequence(CodedMoment::noise_at(work.code_noise[k], offset),
                                             CodedMoment::noise_stride);
    }
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION const Work& work() const { return work_; }

  KOKKOS_FORCEINLINE_FUNCTION void load_gradient(Values& values, int index) const {
    const bool is_wide = work_.gradient.type() == DataType::float32;
    load({work_.gradient.dense_data(), is_wide ? DataType::float32 : formats_.weights}, index,
         values.gradient);
  }

  /// Loads the weights that the caller sees, and ignores any masters.
  KOKKOS_FORCEINLINE_FUNCTION void load_visible_weights(Values& values, int index) const {
    load(visible(), index, values.weight);
  }

  FUSESTEP_FLAT_FUNCTION void load_weights(Values& values, int index) const {
    const Weights& weights = work_.weights;
    if (master_bytes(formats_.master) == 0) return load_visible_weights(values, index);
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
    Row edited;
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
      const Row& row = values.state[k];
      const Row kept{Format::kept_in_state(row[0], Work::is_signed(k)),
                     Format::kept_in_state(row[1], Work::is_signed(k))};
      if (type_of_state(k) == DataType::float32) {
        copy(kept, work_.state[k].template at<float>(index));
      } else if (type_of_state(k) == DataType::int8) {
        const Row noise{next(code_noise_[k], CodedMoment::noise_stride),
                        next(code_noise_[k], CodedMoment::noise_stride)};
        Format::encode(work_.coded(k), index, kept, noise);
      } else {
        both_halves([&](int part) {
          Format::store(work_.state[k].template at<std::uint16_t>(index + part * half),
                        Format::round_moment(row[part], nudges[part], Work::is_signed(k)));
        });
      }
    }
  }

  /// Applies the bounds first.
  FUSESTEP_FLAT_FUNCTION void store_weights(Values& values, int index) {
    if (work_.is_bounded) [[unlikely]] {
      values.each([&](float, float& weight, auto&) { weight = work_.within_group_bounds(weight); });
    }
    const Row& row = values.weight;
    if (formats_.weights == DataType::float32)
      return copy(row, visible().template at<float>(index));
    auto* bits = visible().template at<std::uint16_t>(index);
    if (formats_.master == Master::remainder) {
      both_halves([&](int part) {
        const Narrow remainders = Format::lower_halves(row[part]);
        Format::store(work_.weights.remainders() + index + part * half, remainders);
        Format::store(bits + part * half, Format::round_for(remainders, row[part]));
      });
    } else if (formats_.master == Master::stochastic_rounding) {
      both_halves([&](int part) {
        Wide noise = next(weight_noise_, Noise::weight_stride);
        work_.noise.mix(noise.first);
        work_.noise.mix(noise.second);
        Format::store(bits + part * half,
                      Format::round_with(row[part], Format::upper_halves(noise)));
      });
    } else {
      if (formats_.master == Master::float32) copy(row, work_.weights.masters() + index);
      round_weights(row, bits);
    }
  }

  /// Stores a row as floats, in the order of its elements.
  FUSESTEP_FLAT_FUNCTION static void copy(const Row& row, float* target) {
    both_halves([&](int part) { Format::store_float32(target + part * half, row[part]); });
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

  /// Prefetches as much as a row takes, further on in its array.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* ask_ahead(T* row) {
    constexpr int line = 64;
    FUSESTEP_UNROLL_STATE
    for (int done = 0; done < length * int{sizeof(T)}; done += line) {
      prefetch<Cache::first_level>(row, Walk::rows_ahead * int{sizeof(T)} + done);
    }
    return row;
  }

  FUSESTEP_FLAT_FUNCTION static void load(Numbers array, int index, Row& row) {
    if (array.type == DataType::float32) {
      const float* floats = ask_ahead(array.at<float>(index));
      return both_halves([&](int part) { row[part] = Format::load_float32(floats + part * half); });
    }
    const std::uint16_t* bits = ask_ahead(array.at<std::uint16_t>(index));
    if (array.type == DataType::float16) {
      return both_halves([&](int part) { row[part] = Format::load_float16(bits + part * half); });
    }
    both_halves([&](int part) {
      row[part] = Format::join(Format::template load<Narrow>(bits + part * half));
    });
  }

  FUSESTEP_FLAT_FUNCTION void round_weights(const Row& row, std::uint16_t* target) const {
    if (formats_.weights == DataType::float16) {
      return both_halves([&](int part) { Format::store_float16(target + part * half, row[part]); });
    }
    both_halves(
        [&](int part) { Format::store(target + part * half, Format::round_to_even(row[part])); });
  }

  /// The noise of the next half of a row.
  KOKKOS_FORCEINLINE_FUNCTION static Wide next(Wide& noise, std::uint32_t stride) {
    const Wide present = noise;
    noise = {present.first + half * stride, present.second + half * stride};
    return present;
  }

  Work work_;  // a copy, which no store can alias
  Formats formats_;
  Wide weight_noise_;
  Narrow moment_noise_;
  Wide code_noise_[room];
};

/// Whether this chunk can be updated in rows. Rare cases use the strips of ChunkUpdate. So do
/// chunks of fp32 weights and moments, which need no conversion and already take a single loop
/// there.
template <class Rule>
KOKKOS_FORCEINLINE_FUNCTION bool suits_rows(const ChunkUpdate<Rule, float>& work,
                                            bool reads_gradient) {
  if (work.weights.visible.type() == DataType::float32 && work.moment_type == DataType::float32) {
    return false;
  }
  if (StepOf<Rule, float> step = work.step; !drop_floor(step)) return false;
  const bool has_plain_gradient = work.gradient.exists() && work.coarse_factor == 1;
  const bool rounds_to_nearest = is_16_bit_float(work.moment_type) && !work.has_random_moments;
  return (has_plain_gradient || !reads_gradient) && !rounds_to_nearest && work.limits == nullptr &&
         !work.noise.is_irregular();
}

template <class Walk, class Rule, class Formats, class Body>
void loop_over_rows(const ChunkUpdate<Rule, float>& work, Formats formats, int begin, int end,
                    const Body& body) {
  Walk::Compiled::run([&, formats, begin, end] {
    RowUpdate<Rule, Walk, Formats> rows(work, formats, begin);
    const Body own = body;  // a copy, which no store can alias
    for (int index = begin, last = end; index < last; index += Walk::vector_bytes) own(rows, index);
  });
}

template <class Walk, class... Fixed, class Work, class Body>
bool loop_if_fixed(FormatList<Fixed...> /*all*/, [[maybe_unused]] const Work& work,
                   [[maybe_unused]] RowFormats formats, [[maybe_unused]] int begin,
                   [[maybe_unused]] int end, [[maybe_unused]] const Body& body) {
  return ((Fixed::are(formats) && (loop_over_rows<Walk>(work, Fixed{}, begin, end, body), true)) ||
          ...);
}

#endif

template <class Walk>
concept HasRows = Walk::has_rows;

/// If the chunk suits rows, calls `body(rows, index)` for each whole row among the `n` elements at
/// `offset`. It then advances `offset` and reduces `n` by the elements that it has taken.
template <class Walk, bool reads_gradient = true, class Rule, class Real, class Body>
FUSESTEP_FLAT_FUNCTION void take_rows([[maybe_unused]] const ChunkUpdate<Rule, Real>& work,
                                      [[maybe_unused]] int& offset, [[maybe_unused]] int& n,
                                      [[maybe_unused]] const Body& body) {
#if FUSESTEP_HAS_ROWS
  if constexpr (HasRows<Walk> && std::is_same_v<Real, float>) {
    if (n < Walk::vector_bytes || !suits_rows(work, reads_gradient)) return;
    const int begin = offset;
    offset += n & -Walk::vector_bytes;
    n -= offset - begin;
    const ChunkUpdate<Rule, Real> copy = work;  // so that the caller's can stay in registers
    const RowFormats formats{work.weights.visible.type(), work.weights.master, work.moment_type};
    if constexpr (Walk::has_fixed_row_formats) {
      if (loop_if_fixed<Walk>(fixed_formats_of<Rule>, copy, formats, begin, offset, body)) return;
    }
    loop_over_rows<Walk>(copy, formats, begin, offset, body);
  }
#endif
}

}  // namespace fusestep::detail
