// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <functional>

namespace fusestep::detail::hdf5 {

/// Choices that are not the user's to make. Tests change them, to reach with tiny arrays what
/// otherwise takes huge ones, a GPU or a failing disk.
struct IoTuning {
  /// The bytes of a file that a rank writes or reads at once. With 0, `domain_length` chooses.
  std::int64_t domain = 0;
  /// False copies all arrays as if they lay on a GPU.
  bool direct = true;
  /// Runs between a load's two passes.
  std::function<void()> after_verifying{};
};

/// A weak symbol, which test programs replace.
IoTuning io_tuning();

}  // namespace fusestep::detail::hdf5
