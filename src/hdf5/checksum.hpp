// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fusestep::detail::hdf5 {

/// The share of elements [first, first + count) in their array's checksum. Shares add up, modulo
/// 2^64 and in any order, so ranks can cut an array anywhere, which no library hash allows at the
/// speed of memory. A change within one 32-bit word always shows.
std::uint64_t checksum(const std::byte* elements, std::int64_t element_size, std::int64_t first,
                       std::int64_t count);

inline std::uint64_t checksum(std::string_view bytes) {
  return checksum(reinterpret_cast<const std::byte*>(bytes.data()), 1, 0,
                  static_cast<std::int64_t>(bytes.size()));
}

/// Stands for all that a file holds. `table` has the bytes of its table of checksums.
inline std::uint64_t digest_of(std::uint64_t catalog_checksum, std::string_view table) {
  return catalog_checksum + checksum(table);
}

}  // namespace fusestep::detail::hdf5
