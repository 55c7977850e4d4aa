// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>

#include <Kokkos_Macros.hpp>

#include <cstdint>

namespace fusestep::detail {

KOKKOS_INLINE_FUNCTION constexpr std::int64_t size_of(DataType type) {
  if (type == DataType::float32 || type == DataType::int32 || type == DataType::uint32) return 4;
  if (type == DataType::float64 || type == DataType::int64 || type == DataType::uint64) return 8;
  return type == DataType::int8 || type == DataType::uint8 ? 1 : 2;
}

KOKKOS_INLINE_FUNCTION constexpr bool is_16_bit_float(DataType type) {
  return type == DataType::float16 || type == DataType::bfloat16;
}

KOKKOS_INLINE_FUNCTION constexpr DataType arithmetic_type(DataType type) {
  return type == DataType::float64 ? DataType::float64 : DataType::float32;
}

}  // namespace fusestep::detail
