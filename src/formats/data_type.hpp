// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>

#include <Kokkos_Macros.hpp>

#include <cstdint>

namespace fusestep::detail {

KOKKOS_INLINE_FUNCTION constexpr std::int64_t size_of(DataType type) {
  // Each hex digit, from the right, is the size of one DataType. Comparisons would compile to a
  // jump table.
  constexpr std::uint64_t sizes = 0x8844'2211'2284;
  return static_cast<std::int64_t>(sizes >> (4U * static_cast<unsigned>(type)) & 15U);
}

KOKKOS_INLINE_FUNCTION constexpr bool is_16_bit_float(DataType type) {
  return type == DataType::float16 || type == DataType::bfloat16;
}

KOKKOS_INLINE_FUNCTION constexpr bool is_integer(DataType type) { return type >= DataType::int8; }

/// The integer types come in pairs, with the signed one first.
KOKKOS_INLINE_FUNCTION constexpr bool is_signed_integer(DataType type) {
  return is_integer(type) && (static_cast<int>(type) - static_cast<int>(DataType::int8)) % 2 == 0;
}

KOKKOS_INLINE_FUNCTION constexpr DataType arithmetic_type(DataType type) {
  return type == DataType::float64 ? DataType::float64 : DataType::float32;
}

/// Calls `body(Real{})` with the type of that arithmetic.
template <class Body>
void with_arithmetic(DataType arithmetic, const Body& body) {
  if (arithmetic == DataType::float64) {
    body(double{});
  } else {
    body(float{});
  }
}

}  // namespace fusestep::detail
