// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <set>
#include <string>
#include <vector>

// A program that links cuda_stand_in.cpp sees a node of eight GPUs in place of the CUDA runtime.
// Their memory is the host's and their kernels do nothing, so it shows where and when the library
// and the real Kokkos allocate, launch and wait, but no result.

namespace fusestep::test {

struct CudaLog {
  /// GPUs that were made current, which gives each a context.
  std::set<int> entered{};
  std::set<int> allocated_on{};
  std::set<int> launched_on{};
  int captured_launches = 0;
  /// Calls that CUDA would refuse, or that would end a capture or miss its graph.
  std::vector<std::string> faults{};
};

/// Returns what has been logged since the last call.
CudaLog take_cuda_log();

}  // namespace fusestep::test
