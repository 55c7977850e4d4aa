// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fusestep::test {

/// What this rank asked of MPI, on any thread, seen through its profiling interface.
struct Traffic {
  struct Buffer {
    const char* data;
    std::int64_t bytes;
    int peer;  ///< of a send or receive
  };

  std::vector<Buffer> sends{};
  std::vector<Buffer> receives{};
  /// Those that do not block.
  std::vector<Buffer> all_reduces{};
  /// Blocking broadcasts and all-gathers.
  int other_calls = 0;
  /// One for each round of requests.
  int waits = 0;
};

Traffic traffic_of(const std::function<void()>& action);
/// The traffic up to now. Call it from within the action of `traffic_of`.
Traffic traffic_so_far();

std::int64_t total_bytes(const std::vector<Traffic::Buffer>& buffers);

/// Counts the MPI requests that were started, and neither completed nor freed.
int live_requests();

/// Makes one call of this MPI function fail, after `successes` calls that succeed.
void fail_mpi_call(const std::string& function, int successes);
/// Makes the next MPI_Query_thread deny threads.
void deny_threads_once();

}  // namespace fusestep::test
