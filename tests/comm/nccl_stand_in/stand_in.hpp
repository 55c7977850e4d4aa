// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace fusestep::test {

struct NcclLog {
  std::vector<std::string> faults{};  ///< NCCL's rules that were broken
  std::vector<std::string> calls{};   ///< collectives and sends, as "reduce of 32 floats"
  int opened = 0;
  int aborted = 0;
};

/// Returns what has happened since the last call.
NcclLog take_nccl_log();

/// Changes the GPU that this rank claims to have. At first each rank has its own.
void use_gpu(int gpu);

/// The next communicator that this rank uses reports an error from then on.
void fail_nccl();

/// A group that has not ended after `patience` counts as a deadlock.
void set_nccl_patience(std::chrono::milliseconds patience);

}  // namespace fusestep::test
