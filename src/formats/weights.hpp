// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "noise.hpp"
#include "strided_numbers.hpp"

#include <fusestep/group.hpp>

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

KOKKOS_INLINE_FUNCTION constexpr std::int64_t master_bytes(Master master) {
  if (master == Master::float32) return 4;
  return master == Master::remainder ? 2 : 0;
}

/// Weights and their masters, both from the same element on. The values that are loaded
/// and stored are those of full precision.
struct Weights {
  StridedNumbers visible;
  Master master;      ///< `none` for fp32 and fp64
  void* master_data;  ///< fp32 masters or 16-bit remainders
  /// A master that no longer rounds to its visible weight is loaded as that weight.
  bool follows_visible = false;

  template <class Walk, class Real>
  struct Fetched {
    Pack<Walk, Real> numbers;         ///< the masters, or else the visible weights
    Pack<Walk, std::int16_t> halves;  ///< the remainders, or the weights that masters follow
  };

  template <class Walk, class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk, Real> fetch(std::int64_t index,
                                                                      int n) const {
    Fetched<Walk, Real> fetched{most_precise().fetch<Walk, Real>(index, n), {}};
    if (std::is_same_v<Real, float> && (master == Master::remainder || follows_visible)) {
      const StridedNumbers halves =
          master == Master::remainder ? Numbers{master_data, DataType::int16} : visible;
      fetched.halves = halves.start_read<Walk, std::int16_t>(index, n);
    }
    return fetched;
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* widen(const Fetched<Walk, Real>& fetched, std::int64_t index,
                                          int n, Real* scratch) const {
    if constexpr (std::is_same_v<Real, float>) {
      alignas(64) std::uint16_t room[Walk::strip];
      if (master == Master::remainder) {
        const auto upper = visible.finish_read<Walk>(
            Walk::template as<std::uint16_t>(fetched.numbers), index, n, room);
        join_halves<Walk>(upper, fetched.halves, n, scratch);
        if (follows_visible) drop_stale_remainders<Walk>(upper, n, scratch);
        return scratch;
      }
      if (follows_visible) {
        const auto bits = visible.finish_read<Walk>(
            Walk::template as<std::uint16_t>(fetched.halves), index, n, room);
        float* values = Walk::borrow(fetched.numbers, scratch);
        restart_stale_masters<Walk>(bits, n, values);
        return values;
      }
    }
    return most_precise().widen<Walk>(fetched.numbers, index, n, scratch);
  }

  /// Drops remainders that no longer fit a weight which the caller has edited. Joined with any
  /// remainder, a weight still rounds to itself, with two exceptions: a negative remainder under a
  /// zero weight, which makes NaN, and an infinite weight. There the weight alone is used.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void drop_stale_remainders(
      const Pack<Walk, std::uint16_t>& upper, int n, float* values) {
    if constexpr (Walk::is_one_thread) {
      // A quick test for those cases: doubling drops the sign, and adding 0x100 makes zeros,
      // infinities and NaNs the smallest values.
      std::uint16_t least = 0xFFFF;
      for (int i = 0; i < n; ++i) {
        const auto shifted = static_cast<std::uint16_t>(2 * upper[i] + 0x100);
        least = shifted < least ? shifted : least;
      }
      if (least > 0x100) return;
    }
    Walk::each(n, [&](int i) {
      const float weight = widen_bfloat16(upper[i]);
      values[i] = Kokkos::fabs(values[i] - weight) <= FLT_MAX ? values[i] : weight;
    });
  }

  /// Returns true only if every master still rounds to its visible weight. A CPU asks this first:
  /// edits are rare, and its `values` are the masters themselves, which a pass that only reads them
  /// should not write.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION bool surely_round_to(const std::uint16_t* bits, int n,
                                                   const float* values) const {
    if (visible.type() == DataType::float16) {
      alignas(64) std::uint16_t rounded[Walk::strip];
      store_float16<Walk>(rounded, n, values);
      std::uint16_t differing = 0;
      for (int i = 0; i < n; ++i) differing |= static_cast<std::uint16_t>(rounded[i] ^ bits[i]);
      return differing == 0;
    }
    std::uint32_t furthest = 0;  // from the lower end of what rounds to the weight without a tie
    for (int i = 0; i < n; ++i) {
      const std::uint32_t distance = bits_of(values[i]) + 0x7FFFU - (std::uint32_t{bits[i]} << 16U);
      furthest = distance > furthest ? distance : furthest;
    }
    return furthest < 0xFFFFU;
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void restart_stale_masters(const Pack<Walk, std::uint16_t>& bits,
                                                         int n, float* values) const {
    if constexpr (Walk::is_one_thread) {
      if (surely_round_to<Walk>(bits, n, values)) return;
    }
#if FUSESTEP_DEVICE_PASS
    using backend::round_to_float16;
    using backend::widen_float16;
#endif
    if (visible.type() == DataType::float16) {
      Walk::each(n, [&](int i) {
        values[i] = round_to_float16(values[i]) == bits[i] ? values[i] : widen_float16(bits[i]);
      });
    } else {
      Walk::each(n, [&](int i) {
        values[i] = round_to_bfloat16(values[i]) == bits[i] ? values[i] : widen_bfloat16(bits[i]);
      });
    }
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* load(std::int64_t index, int n, Real* scratch) const {
    return widen<Walk>(fetch<Walk, Real>(index, n), index, n, scratch);
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void copy_to(const Walk& walk, int count, Real* target) const {
    walk.strips(count, [&](int offset, int n) {
      alignas(64) Real scratch[Walk::strip];
      Walk::put(target + offset, n, load<Walk>(offset, n, scratch));
    });
  }

  /// Stores without randomness, as for values that the caller gives.
  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void store(std::int64_t index, int n, const Real* values) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (master == Master::float32) Walk::put(masters() + index, n, values);
      if (is_16_bit_float(visible.type())) {
        return visible.write<Walk, std::uint16_t>(index, n, [&](auto target) {
          if (master == Master::remainder) {
            split_halves<Walk>(target, remainders() + index, n, values);
          } else if (visible.type() == DataType::bfloat16) {
            store_bfloat16<Walk>(target, n, values);
          } else {
            store_float16<Walk>(target, n, values);
          }
        });
      }
    }
    visible.put<Walk>(index, n, values);
  }

  /// Stores the result of an update. `noise` starts at this array's element 0.
  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void store_update(int index, int n, const Real* values,
                                                const Noise& noise) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (master == Master::stochastic_rounding) {
        alignas(64) std::uint32_t nudges[Walk::strip];
        noise.draw_for_weights<Walk>(index, n, nudges);
        return visible.write<Walk, std::uint16_t>(
            index, n, [&](auto target) { store_upper_halves<Walk>(target, n, values, nudges); });
      }
    }
    store<Walk>(index, n, values);
  }

  /// The visible weights stand in if there is no master.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feed master_feed() const {
    return master_data != nullptr ? Feed{master_data, master_bytes(master)} : visible.feed();
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION StridedNumbers most_precise() const {
    return master == Master::float32 ? Numbers{master_data, DataType::float32} : visible;
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION float* masters() const {
    return static_cast<float*>(master_data);
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int16_t* remainders() const {
    return static_cast<std::int16_t*>(master_data);
  }
};

}  // namespace fusestep::detail
