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

/// Finds which of many arrays shares memory with another, in about logarithmic time. Their strides
/// must outlive it.
class AddressMap {
 public:
  /// The owner of some array that shares memory with this one.
  [[nodiscard]] std::optional<std::int32_t> overlap(const Footprint& array) const;
  void insert(const Footprint& array, std::int32_t owner);
  void erase(const Footprint& array, std::int32_t owner);

 private:
  struct Dense {
    std::intptr_t end;
    std::int32_t owner;
  };
  struct Entry {
    Footprint array;
    std::int32_t owner;
  };
  /// Arrays of about one size that start near each other, and repeat with one period. The columns
  /// of a matrix are such a family. They are told apart by where they lie within the period.
  struct Family {
    struct Key {
      int level;            ///< each spans at most 2^level bytes
      std::int64_t region;  ///< each starts in this run of so many bytes
      std::int64_t period;

      auto operator<=>(const Key&) const = default;
    };
    std::multimap<std::int64_t, Entry> by_phase;
    std::int64_t widest = 0;  ///< the most bytes that one covers within the period

    static Key key_of(const Footprint& array);
    [[nodiscard]] std::optional<std::int32_t> overlap(const Footprint& array,
                                                      std::int64_t period) const;
  };

  [[nodiscard]] std::optional<std::int32_t> overlap_of_dense(const Footprint& array) const;

  std::map<std::intptr_t, Dense> dense_;  // by address; these do not overlap each other
  std::map<Family::Key, Family> families_;
};

}  // namespace fusestep::detail
