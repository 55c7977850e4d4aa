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
  const auto share_of = [&](std::int64_t i) {
    const Strides* strides = placement.strides;
    const std::int64_t index = chunk.begin + i;
    const std::int64_t place =
        placement.start + (strides != nullptr ? strides->offset_of(index) : index);
    return scramble(static_cast<std::uint64_t>(place) * splitmix_increment ^ array.bits_at(i));
  };
  walk.add_up(chunk.count, share_of, [&](std::uint64_t sum) { Kokkos::atomic_add(digest, sum); });
}

}  // namespace fusestep::detail
