// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

inline constexpr std::size_t huge_page = std::size_t{1} << 21U;

// Both functions only give advice, and do nothing where the system does not take it.

/// For memory that is yet to be touched. With small pages, a pass over gigabytes would miss the TLB
/// at every page, and the first pass would also fault at each.
void prefer_huge_pages(void* memory, std::int64_t bytes);
/// Also moves what the memory holds onto huge pages. Its addresses and contents stay.
void move_to_huge_pages(void* memory, std::int64_t bytes);

}  // namespace fusestep::detail
