// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/hash.hpp"
#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace fusestep::detail {

/// Adds a chunk's share to the digest of a tensor's array, which starts at the chunk. The shares
/// add up in any order, so a digest does not depend on how the tensor is cut.
template <class Walk>
FUSESTEP_FLAT_FUNCTION void add_digest(const Walk& walk, const StridedNumbers& array, Chunk chunk,
                                       const Placement& placement, std::uint64_t* digest) {
  const auto add = [&](const Strides* strides, const auto& bits_at) {
    const auto share_of = [&](std::int64_t i) {
      const std::int64_t index = chunk.begin + i;
      const std::int64_t place =
          placement.start + (strides != nullptr ? strides->offset_of(index) : index);
      return scramble(static_cast<std::uint64_t>(place) * splitmix_increment ^ bits_at(i));
    };
    walk.add_up(chunk.count, share_of, [&](std::uint64_t sum) { Kokkos::atomic_add(digest, sum); });
  };
  // A CPU vectorises the loop if it knows the size of the numbers.
  if constexpr (Walk::is_one_thread) {
    if (const void* dense = array.dense_data(); dense != nullptr && placement.strides == nullptr) {
      const auto add_words = [&]<class Word>(Word) {
        add(nullptr, [&](std::int64_t i) { return static_cast<const Word*>(dense)[i]; });
      };
      if (size_of(array.type()) == 2) return add_words(std::uint16_t{});
      if (size_of(array.type()) == 4) return add_words(std::uint32_t{});
      if (size_of(array.type()) == 8) return add_words(std::uint64_t{});
    }
  }
  add(placement.strides, [&](std::int64_t i) { return array.bits_at(i); });
}

}  // namespace fusestep::detail
