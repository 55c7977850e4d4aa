// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace fusestep::test {

/// What this rank asked of MPI, seen through its profiling interface.
struct Traffic {
  struct Buffer {
    const char* data;
    std::int64_t bytes;
  };

  std::vector<Buffer> sends{};
  std::vector<Buffer> receives{};
  /// The send buffers of reduce-scatters, all-to-alls and all-gathers.
  std::vector<Buffer> collectives{};
  std::vector<Buffer> all_reduces{};
  /// Waits that ended while other requests were still under way.
  int overlapped_waits = 0;
};

Traffic traffic_of(const std::function<void()>& action);
std::int64_t total_bytes(const std::vector<Traffic::Buffer>& buffers);

}  // namespace fusestep::test
