// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"

#include <cstdint>

// The conversions for which compilers do not find AVX2's instructions. Each gives the bits of its
// portable twin, but for the payload of a NaN. They exist only where FUSESTEP_X86 is 1.

namespace fusestep::detail::avx2 {

void load_float16(const std::uint16_t* source, int n, float* values);
void store_float16(std::uint16_t* target, int n, const float* values);

void load_bfloat16(const std::uint16_t* source, int n, float* values);
void store_bfloat16(std::uint16_t* target, int n, const float* values);

/// Adds the square of element i to lane i % 16. Unless null, `ahead` is prefetched meanwhile, at
/// `ahead_bytes` an element.
void add_squares(double* lanes, int n, const float* values, const void* ahead,
                 std::int64_t ahead_bytes);

}  // namespace fusestep::detail::avx2
