// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "data_type.hpp"
#include "feeds.hpp"
#include "halves.hpp"

#include <Kokkos_Core.hpp>

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <type_traits>

// Arrays of plain floating-point numbers, a strip at a time. `Real` is the type of the arithmetic:
// double for fp64 arrays, float for all others. `Walk` is one of device/*_walk.hpp.

namespace fusestep::detail {

/// An array of numbers whose type is known at run time.
struct Numbers {
  void* data;
  DataType type;

  template <class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION T* at(std::int64_t index) const {
    return static_cast<T*>(data) + index;
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Feed feed() const { return {data, size_of(type)}; }

  /// The same array from its element `index` on.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers from(std::int64_t index) const {
    return {.data = data == nullptr ? nullptr : at<std::byte>(index * size_of(type)), .type = type};
  }
};

/// What a state array keeps of a value. Subnormal numbers become 0, since they slow some processors
/// a hundredfold. So do negative numbers in an array that has no sign.
template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real kept_in_state(Real value, bool has_sign) {
  constexpr Real smallest = std::is_same_v<Real, float> ? Real(FLT_MIN) : Real(DBL_MIN);
  return (has_sign ? Kokkos::fabs(value) : value) < smallest ? Real(0) : value;
}

/// `after - before`, but 0 rather than NaN for an infinite weight that has not changed.
template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real change_between(Real before, Real after) {
  return after == before ? Real(0) : after - before;
}

// Loading has two halves, so that a GPU thread can start all its loads before it waits for one.

/// Starts to load `n` numbers from `index` on.
template <class Walk, class Real>
KOKKOS_FORCEINLINE_FUNCTION Pack<Walk, Real> fetch(Numbers array, std::int64_t index, int n) {
  if constexpr (std::is_same_v<Real, float>) {
    if (is_16_bit_float(array.type)) {
      return Walk::template as<Real>(Walk::read(array.at<std::uint16_t>(index), n));
    }
  }
  return Walk::read(array.at<Real>(index), n);
}

/// The values that were fetched: in `scratch`, or in the array itself where the walk allows that.
template <class Walk, class Real>
KOKKOS_FORCEINLINE_FUNCTION Real* widen(DataType type, const Pack<Walk, Real>& fetched, int n,
                                        Real* scratch) {
  if constexpr (std::is_same_v<Real, float>) {
    if (type == DataType::bfloat16) {
      load_bfloat16<Walk>(Walk::template as<std::uint16_t>(fetched), n, scratch);
      return scratch;
    }
    if (type == DataType::float16) {
      load_float16<Walk>(Walk::template as<std::uint16_t>(fetched), n, scratch);
      return scratch;
    }
  }
  return Walk::borrow(fetched, scratch);
}

template <class Walk, class Real>
KOKKOS_FORCEINLINE_FUNCTION Real* load(Numbers array, std::int64_t index, int n, Real* scratch) {
  return widen<Walk>(array.type, fetch<Walk, Real>(array, index, n), n, scratch);
}

/// Rounds to nearest. `values` may be what `load` returned.
template <class Walk, class Real>
KOKKOS_FORCEINLINE_FUNCTION void store(Numbers array, std::int64_t index, int n,
                                       const Real* values) {
  if constexpr (std::is_same_v<Real, float>) {
    if (array.type == DataType::bfloat16) {
      store_bfloat16<Walk>(array.at<std::uint16_t>(index), n, values);
      return;
    }
    if (array.type == DataType::float16) {
      store_float16<Walk>(array.at<std::uint16_t>(index), n, values);
      return;
    }
  }
  Walk::put(array.at<Real>(index), n, values);
}

}  // namespace fusestep::detail
