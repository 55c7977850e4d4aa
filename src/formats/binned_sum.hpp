// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Macros.hpp>

#include <cstdint>

namespace fusestep::detail {

/// A sum of doubles whose bits do not depend on the order or grouping of its terms.
///
/// The range of double is divided into fixed bins of 32 bits, each with an integer total. Only the
/// three highest bins that any term reaches are kept, at least 65 bits, and no carry passes between
/// them before `value`; so dropping a bin early or late comes to the same. Holds 2^31 terms.
class BinnedSum {
 public:
  BinnedSum() = default;

  KOKKOS_INLINE_FUNCTION explicit BinnedSum(double term) {
    const auto bits = __builtin_bit_cast(std::uint64_t, term);
    const std::uint64_t exponent = (bits >> 52U) & 0x7FFU;
    const std::int64_t sign = (bits >> 63U) != 0 ? -1 : 1;
    const std::uint64_t implicit_one = std::uint64_t{1} << 52U;
    if (exponent == 0x7FFU) {
      top_ = (bits & (implicit_one - 1)) != 0 ? nan_bin : infinite_bin;
      (sign < 0 ? middle_ : high_) = 1;
      return;
    }
    const std::uint64_t digits = (bits & (implicit_one - 1)) | (exponent == 0 ? 0 : implicit_one);
    const std::uint64_t leading_bit = (exponent == 0 ? 1 : exponent) + 51;
    const std::uint64_t shift = leading_bit % 32 + 12;
    top_ = static_cast<std::int64_t>(leading_bit / 32);
    high_ = sign * static_cast<std::int64_t>(digits >> (64 - shift));
    middle_ = sign * static_cast<std::int64_t>((digits << shift) >> 32U);
    low_ = sign * static_cast<std::int64_t>((digits << shift) & 0xFFFFFFFFU);
  }

  KOKKOS_INLINE_FUNCTION BinnedSum& operator+=(BinnedSum other) {
    raise_to(other.top_);
    other.raise_to(top_);
    high_ += other.high_;
    middle_ += other.middle_;
    low_ += other.low_;
    return *this;
  }

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double value() const {
    if (top_ >= infinite_bin) {
      const bool is_nan = top_ == nan_bin || (high_ != 0 && middle_ != 0);
      const std::uint64_t upper = is_nan ? 0x7FF8 : middle_ != 0 ? 0xFFF0 : 0x7FF0;
      return __builtin_bit_cast(double, upper << 48U);
    }
    // The low bin's unit may be too small for a double, so multiply twice by its square root.
    const std::int64_t half_exponent = 16 * (top_ - 2) - 537;
    const auto root =
        __builtin_bit_cast(double, static_cast<std::uint64_t>(half_exponent + 1023) << 52U);
    if (high_ >= 0 && middle_ >= 0 && low_ >= 0) return units() * root * root;
    // Bins of opposite signs would cancel after they had been rounded.
    const BinnedSum carried = with_carries(1);
    return (carried.high_ >= 0 ? carried.units() : -with_carries(-1).units()) * root * root;
  }

 private:
  /// Here `high_` counts the positive infinities, and `middle_` the negative ones.
  static constexpr std::int64_t infinite_bin = 100;
  static constexpr std::int64_t nan_bin = 200;

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double units() const {
    return static_cast<double>(high_) * 0x1p64 +
           (static_cast<double>(middle_) * 0x1p32 + static_cast<double>(low_));
  }

  /// The sum times `sign`, with only its highest bin allowed to be negative.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION BinnedSum with_carries(std::int64_t sign) const {
    BinnedSum sum;
    const std::int64_t middle = sign * middle_ + (sign * low_ >> 32);
    sum.low_ = sign * low_ & 0xFFFFFFFF;
    sum.middle_ = middle & 0xFFFFFFFF;
    sum.high_ = sign * high_ + (middle >> 32);
    return sum;
  }

  KOKKOS_INLINE_FUNCTION void raise_to(std::int64_t top) {
    for (int dropped = 0; dropped < 3 && top_ + dropped < top; ++dropped) {
      low_ = middle_;
      middle_ = high_;
      high_ = 0;
    }
    if (top > top_) top_ = top;
  }

  std::int64_t top_ = 0;
  std::int64_t high_ = 0;
  std::int64_t middle_ = 0;
  std::int64_t low_ = 0;
};

/// What chunks, teams and ranks add up, in any order: two sums, and the lowest index of
/// a tensor that was not finite.
struct SumPair {
  static constexpr std::int64_t no_tensor = 0x7FFFFFFF;

  BinnedSum first{};
  BinnedSum second{};
  std::int64_t non_finite_tensor = no_tensor;

  KOKKOS_INLINE_FUNCTION SumPair& operator+=(const SumPair& other) {
    first += other.first;
    second += other.second;
    if (other.non_finite_tensor < non_finite_tensor) non_finite_tensor = other.non_finite_tensor;
    return *this;
  }
};

}  // namespace fusestep::detail
