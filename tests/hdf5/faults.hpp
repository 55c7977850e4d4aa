// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace fusestep::test {

/// A call to the file system.
struct FileCall {
  std::string_view name;
  std::string path{};
  std::int64_t offset = 0;  ///< both for pread and pwrite
  std::int64_t size = 0;
};

// What can happen to pread and pwrite besides an error number.
inline constexpr int moves_half = -1;
inline constexpr int moves_nothing = -2;
inline constexpr int reads_wrong_bytes = -3;

/// During its life, system calls of this process misbehave, whichever library makes them.
class Faults {
 public:
  struct Kinds {
    bool no_locks = false;
    /// Runs before each fsync, and returns the error number to fail with, or 0.
    std::function<int(int descriptor)> on_sync{};
    /// The same for pread.
    std::function<int()> on_read{};
    /// `on_call` does the same for every call on `folder` or on anything in it.
    std::string folder{};
    std::function<int(const FileCall&)> on_call{};
  };

  explicit Faults(Kinds kinds);
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;
  ~Faults();

 private:
  Kinds kinds_;
};

}  // namespace fusestep::test
