// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/numbers.hpp"
#include "../formats/selection.hpp"
#include "../formats/strides.hpp"
#include "../plan/range.hpp"
#include "device.hpp"

namespace fusestep::detail {

/// An array in a device's memory, as host code sees it.
struct StridedArray {
  Numbers origin;
  Strides strides{};

  /// The array of just these elements. Their axes are those of the tensor.
  [[nodiscard]] StridedArray select(const Selection& elements) const;

  // Both copy a range of the array's elements. On the host those elements are contiguous.

  /// Waits until the elements have arrived.
  void download(const Device& device, Range range, void* target) const;
  /// The caller may reuse `source` on return.
  void upload(const Device& device, Range range, const void* source) const;
};

}  // namespace fusestep::detail
