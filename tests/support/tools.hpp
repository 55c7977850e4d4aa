// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

// Watches the library through Kokkos Tools callbacks.
//
// Under AddressSanitizer the callbacks also poison the library's device allocations, except during
// kernels and deep copies. Host code that touches them then fails, as it would on a GPU.

namespace fusestep::test {

/// Called by main, before Kokkos is initialised.
void install_tools();
bool device_memory_is_poisoned();

/// Lifts the poison while it lives. Use it around work on device memory that Kokkos does not see,
/// such as that of a second host thread or of NCCL.
struct Unpoisoned {
  Unpoisoned();
  Unpoisoned(const Unpoisoned&) = delete;
  Unpoisoned& operator=(const Unpoisoned&) = delete;
  ~Unpoisoned();
};

/// What Kokkos was asked to do, by label.
struct Activity {
  std::vector<std::string> kernels{};
  std::vector<std::string> allocations{};
  std::vector<std::string> fences{};
  std::vector<std::string> regions{};
  std::vector<std::string> copies{};  ///< "destination <- source"
  /// The most that the library held at once, above what it held at the start.
  std::int64_t peak_bytes = 0;
};

Activity watch(const std::function<void()>& action);

struct Allocation {
  std::string label;
  std::int64_t bytes;
};

/// The library's live allocations, by the address of their data.
const std::map<const char*, Allocation>& library_allocations();

}  // namespace fusestep::test
