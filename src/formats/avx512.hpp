// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "avx2.hpp"

#include <cstdint>

// As avx2.hpp, for the few conversions that compilers do not find in AVX-512 either.

namespace fusestep::detail::avx512 {

void load_float16(const std::uint16_t* source, int n, float* values);
void store_float16(std::uint16_t* target, int n, const float* values);

void decode(const CodedMoment& moment, int index, int n, float* values);
void encode(const CodedMoment& moment, int index, int n, const float* values, std::uint32_t noise);

}  // namespace fusestep::detail::avx512
