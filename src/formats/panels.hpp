// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "strides.hpp"

#include <cstdint>

// An array is crossed if it is read across its own layout, as a transposed gradient is. Each of its
// cache lines then serves many rows, and so many chunks. A thread therefore transposes a panel of
// several rows at once, and takes its next strips from that.

namespace fusestep::detail {

/// Lets this thread keep panels while it does its share of one launch. No other thread may change
/// the elements of that share meanwhile. A scope within another does nothing.
class PanelScope {
 public:
  /// The thread goes through at most so many elements, which bounds the size of its panels.
  explicit PanelScope(std::int64_t elements);
  ~PanelScope();
  PanelScope(const PanelScope&) = delete;
  PanelScope& operator=(const PanelScope&) = delete;
  PanelScope(PanelScope&&) = delete;
  PanelScope& operator=(PanelScope&&) = delete;

 private:
  bool is_outermost_;
};

// These take the arguments of `gather` and `scatter`, for a crossed array.

/// Returns false if a panel would not help, or if there is no memory for one.
bool gather_from_panels(const Strides& strides, void* origin, std::int64_t element_bytes,
                        std::int64_t first, std::int64_t count, void* room);
/// Gives the array's panel the values that are being stored in the array.
void update_panel(const Strides& strides, const void* origin, std::int64_t element_bytes,
                  std::int64_t first, std::int64_t count, const void* values);

}  // namespace fusestep::detail
