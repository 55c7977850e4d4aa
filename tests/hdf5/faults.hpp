// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <functional>

namespace fusestep::test {

/// During its life, system calls of this process misbehave, whichever library makes them.
class Faults {
 public:
  struct Kinds {
    bool no_locks = false;
    /// Runs before each fsync, and returns the error number to fail with, or 0.
    std::function<int(int descriptor)> on_sync{};
    /// The same for pread.
    std::function<int()> on_read{};
  };

  explicit Faults(Kinds kinds);
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;
  ~Faults();

 private:
  Kinds kinds_;
};

}  // namespace fusestep::test
