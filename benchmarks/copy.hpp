// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/group.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

namespace bench {

/// The bytes that an update reads and writes for a weight of `bytes` and its master.
std::int64_t weight_traffic(std::int64_t bytes, fusestep::Master master);

/// The runtime's own copy within the device's memory, such as cudaMemcpyAsync.
class Copy {
 public:
  explicit Copy(std::int64_t most_traffic);

  /// Enqueues a copy whose bytes read and bytes written add up to `traffic`.
  void run(std::int64_t traffic) const;

 private:
  Kokkos::View<unsigned char*> source_;
  Kokkos::View<unsigned char*> target_;
};

}  // namespace bench
