// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Rounds terms to integer multiples of one quantum, which follows from a bound on them all. Their
/// sum then depends on no order, and so not on how a tensor is cut into blocks. A BinnedSum needs
/// no bound, but is too slow to take every element.
class FixedPoint {
 public:
  /// An int64 holds the sum of so many terms.
  static constexpr std::int64_t most_terms = 8192;

  /// `top` is a power of two that no term exceeds.
  KOKKOS_FORCEINLINE_FUNCTION explicit FixedPoint(double top) : shift_(12 * top) {}

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION double quantum() const { return shift_ / 12 * 0x1p-49; }

  /// The term in quanta, modulo 2^64. The addition rounds it.
  KOKKOS_FORCEINLINE_FUNCTION std::uint64_t operator()(double term) const {
    return __builtin_bit_cast(std::uint64_t, term + shift_) -
           __builtin_bit_cast(std::uint64_t, shift_);
  }

 private:
  double shift_;
};

/// Integers in the order of the magnitudes, with NaN above infinity.
KOKKOS_FORCEINLINE_FUNCTION std::int64_t magnitude_bits(double value) {
  return __builtin_bit_cast(std::int64_t, value) & INT64_MAX;
}

/// A wide sum of quanta, `high` times 2^32 plus `low`; and the largest of some magnitudes' bits.
struct Tally {
  std::int64_t high = 0;
  std::int64_t low = 0;
  std::int64_t largest = 0;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void add(std::uint64_t quanta) {
    Walk::add_to(high, static_cast<std::int64_t>(quanta) >> 32);
    Walk::add_to(low, static_cast<std::int64_t>(quanta & 0xFFFFFFFFU));
  }
};

}  // namespace fusestep::detail
