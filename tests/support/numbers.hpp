// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

// Number formats worked out from their definitions, sharing no code with the library.

namespace fusestep::test {

using Values = std::vector<double>;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

enum class Type : std::uint8_t { fp32, fp64, fp16, bf16 };

std::size_t bytes_of(Type type);
/// The type of the state that goes with a weight.
Type state_type(Type weight);

/// The gap between neighbouring numbers of `type` at `value`.
double spacing(Type type, double value);
/// To nearest, ties to even.
double round_to(Type type, double value);
Values round_to(Type type, Values values);

/// For the 16-bit types.
double decode(Type type, std::uint16_t bits);
std::uint16_t encode(Type type, double value);

/// Gives the same numbers with every standard library, which the distributions of <random> do not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}
  double uniform(double low, double high);
  std::size_t below(std::size_t count);
  bool chance(double probability);
  /// In (-size, size).
  Values values(std::size_t count, double size = 1);

 private:
  std::mt19937_64 engine_;
};

}  // namespace fusestep::test
