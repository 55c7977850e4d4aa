// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>

// Serves the library and is not part of the interface.

namespace fusestep::detail {

/// The type of an array's elements. Checkpoints store these numbers, so their order is fixed.
enum class DataType : std::uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64
};

inline constexpr int max_rank = 8;

}  // namespace fusestep::detail
