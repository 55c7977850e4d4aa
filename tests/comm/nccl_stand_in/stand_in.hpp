// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace fusestep::test {

struct NcclLog {
  std::vector<std::string> faults{};  ///< NCCL's rules that were broken
  std::int64_t sent_bytes = 0;
  int opened = 0;
  int destroyed = 0;
  int aborted = 0;
};

/// Returns what has happened since the last call.
NcclLog take_nccl_log();

/// From then on, this rank's newest communicator reports an error.
void fail_nccl();

/// A group that has not ended after `patience` counts as a deadlock.
void set_nccl_patience(std::chrono::milliseconds patience);

}  // namespace fusestep::test
