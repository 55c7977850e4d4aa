// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// Rows and columns in host memory. The steps count elements, and may be negative or 0.
struct Plane {
  std::byte* data;
  std::int64_t row_step;
  std::int64_t column_step;
};

/// Copies elements of 1, 2, 4, 8 or 16 bytes, which need not be aligned. It writes nothing else,
/// and is the inner loop of every copy between layouts.
void copy_plane(std::int64_t element_bytes, const Plane& to, const Plane& from, std::int64_t rows,
                std::int64_t columns);

/// Asks for the plane's cache lines, which need not exist.
void prefetch_plane(std::int64_t element_bytes, const Plane& plane, std::int64_t rows,
                    std::int64_t columns);

}  // namespace fusestep::detail
