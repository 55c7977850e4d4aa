// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "formats/strides.hpp"

#include <cstdint>
#include <map>
#include <optional>

namespace fusestep::detail {

/// The memory that an array takes up.
struct Footprint {
  const void* data;
  std::int64_t element_bytes;
  std::int64_t size;
  const Strides* strides = nullptr;  ///< on the host; null for a dense array
};

/// Whether two of an array's indices lead to one element.
bool repeats_elements(const Strides& strides);
/// Whether two arrays have a byte in common. The test is exact, so arrays may interleave.
bool share_memory(const Footprint& a, const Footprint& b);

/// The arrays that are written, so that no two share any memory. Their strides must outlive it.
class AddressMap {
 public:
  /// The owner of some array that shares memory with this one.
  [[nodiscard]] std::optional<std::int32_t> overlap(const Footprint& array) const;
  void insert(const Footprint& array, std::int32_t owner);
  void erase(const Footprint& array);

 private:
  struct Dense {
    std::intptr_t end;
    std::int32_t owner;
  };
  struct Interleaved {
    Footprint array;
    std::int32_t owner;
  };

  // Both maps are keyed by an array's lowest address, which no two arrays have in common.
  std::map<std::intptr_t, Dense> dense_;
  std::map<std::intptr_t, Interleaved> strided_;
  std::int64_t widest_strided_ = 0;
};

}  // namespace fusestep::detail
