// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../plan/range.hpp"
#include "strided.hpp"

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// A rectangular part of an array, given by the indices of its elements in that array. The indices
/// are in rising order.
struct Selection {
  std::int64_t first = 0;
  std::size_t axes = 1;  ///< the slowest first
  PerAxis counts{1};
  PerAxis strides{1};

  static Selection of(Range range) { return {.first = range.begin, .counts = {range.size()}}; }

  [[nodiscard]] std::int64_t size() const {
    std::int64_t product = 1;
    for (std::size_t axis = 0; axis < axes; ++axis) product *= counts[axis];
    return product;
  }

  /// From its first element to its last.
  [[nodiscard]] Range span() const {
    std::int64_t last = first;
    for (std::size_t axis = 0; axis < axes; ++axis) last += (counts[axis] - 1) * strides[axis];
    return {first, last + 1};
  }

  [[nodiscard]] bool is_range() const { return span().size() == size(); }

  /// Calls `visit(run, done)` for each range of neighbours; `done` counts the elements before it.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    std::size_t outer = axes;
    std::int64_t length = 1;
    while (outer > 0 && (strides[outer - 1] == length || counts[outer - 1] == 1)) {
      length *= counts[--outer];
    }
    const std::int64_t total = size();
    PerAxis index{};
    for (std::int64_t done = 0, begin = first; done < total; done += length) {
      visit(Range{begin, begin + length}, done);
      for (std::size_t axis = outer; axis-- > 0;) {
        begin += strides[axis];
        if (++index[axis] < counts[axis]) break;
        begin -= counts[axis] * strides[axis];
        index[axis] = 0;
      }
    }
  }
};

}  // namespace fusestep::detail
