// SPDX-License-Identifier: Apache-2.0
#include "device/huge_pages.hpp"

#include <fstream>
#include <memory>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fusestep::detail {

#ifdef MADV_HUGEPAGE

namespace {

void advise(void* memory, std::int64_t bytes, int advice) {
  auto space = static_cast<std::size_t>(bytes);
  if (std::align(huge_page, huge_page, memory, space) != nullptr) {
    madvise(memory, space / huge_page * huge_page, advice);
  }
}

/// Linux would move memory even where the site has turned huge pages off.
bool site_allows_huge_pages() {
  std::string choices;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
  return choices.find("[never]") == std::string::npos;
}

}  // namespace

void prefer_huge_pages(void* memory, std::int64_t bytes) { advise(memory, bytes, MADV_HUGEPAGE); }

void move_to_huge_pages(void* memory, std::int64_t bytes) {
  constexpr int collapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older headers lack
  static const bool is_allowed = site_allows_huge_pages();
  prefer_huge_pages(memory, bytes);
  if (is_allowed) advise(memory, bytes, collapse);
}

#else

void prefer_huge_pages(void* /*memory*/, std::int64_t /*bytes*/) {}
void move_to_huge_pages(void* /*memory*/, std::int64_t /*bytes*/) {}

#endif

}  // namespace fusestep::detail
