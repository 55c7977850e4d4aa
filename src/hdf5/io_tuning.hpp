// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>
#include <limits>

namespace fusestep::detail::hdf5 {

/// Choices that are not the user's to make. Tests change them, to reach with tiny arrays what
/// otherwise takes huge ones, a GPU or a failing disk.
struct IoTuning {
  /// Elements in one read or write at most, below the buffers' own limit.
  std::int64_t tile = std::numeric_limits<std::int64_t>::max();
  /// False ignores Slice::data where there is Slice::copy, as if the arrays lay on a GPU.
  bool direct = true;
  /// Runs between a load's two passes.
  std::function<void()> after_verifying{};
};

/// A weak symbol, which test programs replace.
IoTuning io_tuning();

}  // namespace fusestep::detail::hdf5
