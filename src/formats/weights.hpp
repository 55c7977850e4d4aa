// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "noise.hpp"
#include "numbers.hpp"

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
  Numbers visible;
  Master master;      ///< `none` for fp32 and fp64
  void* master_data;  ///< fp32 masters or 16-bit remainders

  template <class Walk, class Real>
  struct Fetched {
    Pack<Walk, Real> numbers;  ///< the masters, or else the visible weights
    Pack<Walk, std::int16_t> remainders;
  };

  template <class Walk, class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Fetched<Walk, Real> fetch(std::int64_t index,
                                                                      int n) const {
    Fetched<Walk, Real> fetched{detail::fetch<Walk, Real>(most_precise(), index, n), {}};
    if (std::is_same_v<Real, float> && master == Master::remainder) {
      fetched.remainders = Walk::read(remainders() + index, n);
    }
    return fetched;
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* widen(const Fetched<Walk, Real>& fetched, int n,
                                          Real* scratch) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (master == Master::remainder) {
        join_halves<Walk>(Walk::template as<std::uint16_t>(fetched.numbers), fetched.remainders, n,
                          scratch);
        return scratch;
      }
    }
    return detail::widen<Walk>(most_precise().type, fetched.numbers, n, scratch);
  }

  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION Real* load(std::int64_t index, int n, Real* scratch) const {
    return widen<Walk>(fetch<Walk, Real>(index, n), n, scratch);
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
      if (master == Master::remainder) {
        split_halves<Walk>(visible.at<std::uint16_t>(index), remainders() + index, n, values);
        return;
      }
    }
    detail::store<Walk>(visible, index, n, values);
  }

  /// Stores the result of an update. `noise` starts at this array's element 0.
  template <class Walk, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void store_update(int index, int n, const Real* values,
                                                const Noise& noise) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (master == Master::stochastic_rounding) {
        alignas(64) std::uint32_t nudges[Walk::strip];
        noise.draw<Walk>(index, n, nudges);
        store_upper_halves<Walk>(visible.at<std::uint16_t>(index), n, values, nudges);
        return;
      }
    }
    store<Walk>(index, n, values);
  }

  /// The visible weights stand in if there is no master.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Stream master_stream() const {
    return master_data != nullptr ? Stream{master_data, master_bytes(master)} : visible.stream();
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers most_precise() const {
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
