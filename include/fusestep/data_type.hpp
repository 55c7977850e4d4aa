// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>

// Serves the library and is not part of the interface.

namespace fusestep::detail {

/// Checkpoints hold these numbers.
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
