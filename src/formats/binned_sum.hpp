// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Macros.hpp>

#include <cstdint>

namespace fusestep::detail {

/// A sum of non-negative doubles whose bits do not depend on the order or grouping of its terms.
///
/// The range of double is divided into fixed bins of 32 bits, each with an integer total. Only the
/// three highest bins that any term reaches are kept, at least 65 bits, and no carry passes between
/// them before `value`; so dropping a bin early or late comes to the same. Holds 2^32 terms.
class BinnedSum {
 public:
  BinnedSum() = default;

  KOKKOS_INLINE_FUNCTION explicit BinnedSum(double term) {
    const auto bits = __builtin_bit_cast(std::uint64_t, term);
    const std::uint64_t exponent = (bits >> 52U) & 0x7FFU;
    const std::uint64_t implicit_one = std::uint64_t{1} << 52U;
    if (exponent == 0x7FFU) {
      top_ = (bits & (implicit_one - 1)) != 0 ? nan_bin : infinite_bin;
      return;
    }
    const std::uint64_t digits = (bits & (implicit_one - 1)) | (exponent == 0 ? 0 : implicit_one);
    const std::uint64_t leading_bit = (exponent == 0 ? 1 : exponent) + 51;
    const std::uint64_t shift = leading_bit % 32 + 12;
    top_ = static_cast<std::int64_t>(leading_bit / 32);
    high_ = digits >> (64 - shift);
    middle_ = (digits << shift) >> 32U;
    low_ = (digits << shift) & 0xFFFFFFFFU;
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
    if (top_ == nan_bin) return __builtin_bit_cast(double, std::uint64_t{0x7FF8} << 48U);
    if (top_ == infinite_bin) return __builtin_bit_cast(double, std::uint64_t{0x7FF0} << 48U);
    // The low bin's unit may be too small for a double, so multiply twice by its square root.
    const std::int64_t half_exponent = 16 * (top_ - 2) - 537;
    const auto root =
        __builtin_bit_cast(double, static_cast<std::uint64_t>(half_exponent + 1023) << 52U);
    const double units = static_cast<double>(high_) * 0x1p64 +
                         (static_cast<double>(middle_) * 0x1p32 + static_cast<double>(low_));
    return units * root * root;
  }

 private:
  static constexpr std::int64_t infinite_bin = 100;
  static constexpr std::int64_t nan_bin = 200;

  KOKKOS_INLINE_FUNCTION void raise_to(std::int64_t top) {
    for (int dropped = 0; dropped < 3 && top_ + dropped < top; ++dropped) {
      low_ = middle_;
      middle_ = high_;
      high_ = 0;
    }
    if (top > top_) top_ = top;
  }

  std::int64_t top_ = 0;
  std::uint64_t high_ = 0;
  std::uint64_t middle_ = 0;
  std::uint64_t low_ = 0;
};

/// What blocks, teams and ranks add up, in any order: two sums of squares, and the lowest index of
/// a tensor that was not finite.
struct SquareSums {
  static constexpr std::int64_t no_tensor = 0x7FFFFFFF;

  BinnedSum first{};
  BinnedSum second{};
  std::int64_t non_finite_tensor = no_tensor;

  KOKKOS_INLINE_FUNCTION SquareSums& operator+=(const SquareSums& other) {
    first += other.first;
    second += other.second;
    if (other.non_finite_tensor < non_finite_tensor) non_finite_tensor = other.non_finite_tensor;
    return *this;
  }
};

}  // namespace fusestep::detail
