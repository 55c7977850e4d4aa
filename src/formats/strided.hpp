// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// A number for each axis, and 0 past the last.
using PerAxis = std::array<std::int64_t, 8>;

/// An array in host memory. Strides count elements.
struct Strided {
  std::byte* data;
  PerAxis strides;
};

/// Copies element (i, j) to (i, j), for elements of 1, 2, 4 or 8 bytes. `count` is not empty.
void copy_strided(std::int64_t size, const Strided& to, const Strided& from, const PerAxis& count);

}  // namespace fusestep::detail
