// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fusestep::detail {

inline constexpr std::size_t huge_page = std::size_t{1} << 21U;

/// Asks for huge pages. With small ones, a pass over gigabytes would miss the TLB at every page,
/// and the first pass would also fault at each.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  auto space = static_cast<std::size_t>(bytes);
  if (std::align(huge_page, huge_page, memory, space) != nullptr) {
    madvise(memory, space / huge_page * huge_page, MADV_HUGEPAGE);  // advice: failure is harmless
  }
#endif
}

}  // namespace fusestep::detail
