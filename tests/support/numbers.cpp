// SPDX-License-Identifier: Apache-2.0
#include "support/numbers.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::test {
namespace {

struct Format {
  int fraction_bits;
  int bias;
};

Format format_of(Type type) {
  switch (type) {
    case Type::fp16: return {10, 15};
    case Type::bf16: return {7, 127};
    case Type::fp32: return {23, 127};
    default: return {52, 1023};
  }
}

/// Subnormal numbers have the exponent of the smallest normal one.
int exponent_of(Format format, double value) {
  return std::max(std::ilogb(value), 1 - format.bias);
}

}  // namespace

std::size_t bytes_of(Type type) {
  if (type == Type::fp64) return 8;
  return type == Type::fp32 ? 4 : 2;
}

Type state_type(Type weight) { return weight == Type::fp64 ? Type::fp64 : Type::fp32; }

double spacing(Type type, double value) {
  const Format format = format_of(type);
  return std::ldexp(1.0, exponent_of(format, value) - format.fraction_bits);
}

double round_to(Type type, double value) {
  if (type == Type::fp64 || !std::isfinite(value)) return value;
  const double gap = spacing(type, value);
  const double rounded = std::nearbyint(value / gap) * gap;
  return std::ilogb(rounded) > format_of(type).bias ? std::copysign(infinity, value) : rounded;
}

Values round_to(Type type, Values values) {
  for (double& value : values) value = round_to(type, value);
  return values;
}

double decode(Type type, std::uint16_t bits) {
  const auto [fraction_bits, bias] = format_of(type);
  const int one = 1 << fraction_bits;
  const int fraction = bits % one;
  const int field = bits % 0x8000 / one;
  double size =
      std::ldexp(field == 0 ? fraction : one + fraction, std::max(field, 1) - bias - fraction_bits);
  if (field == 2 * bias + 1) size = fraction == 0 ? infinity : not_a_number;
  return bits < 0x8000 ? size : -size;
}

std::uint16_t encode(Type type, double value) {
  const Format format = format_of(type);
  const int one = 1 << format.fraction_bits;
  const double size = std::abs(round_to(type, value));
  int bits = (2 * format.bias + 1) * one + (std::isnan(size) ? one / 2 : 0);
  if (std::isfinite(size)) {
    bits = (exponent_of(format, size) + format.bias - 1) * one +
           static_cast<int>(size / spacing(type, size));
  }
  return static_cast<std::uint16_t>(bits + (std::signbit(value) ? 0x8000 : 0));
}

double Random::uniform(double low, double high) {
  return low + (high - low) * 0x1p-53 * static_cast<double>(engine_() >> 11U);
}

std::size_t Random::below(std::size_t count) { return engine_() % count; }

bool Random::chance(double probability) { return uniform(0, 1) < probability; }

Values Random::values(std::size_t count, double size) {
  Values values(count);
  for (double& value : values) value = uniform(-size, size);
  return values;
}

}  // namespace fusestep::test
