// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "strided_numbers.hpp"

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// Shows a CPU thread a chunk's weights and gradient as dense arrays, one segment after another, so
/// that its loop knows nothing of strides. A long row is used where it lies, and anything else is
/// copied, a strip at a time.
class Segments {
 public:
  struct Plan {
    int size;  ///< of the chunk
    /// Whether a segment may be a long row instead of whole strips. It is false where results
    /// depend on where strips start, as norms and 8-bit moments do.
    bool follows_rows;
    bool writes_weights;
  };

  /// The weights or the gradient. Indices count from the chunk's start, but only those within the
  /// present segment are valid.
  class Array {
   public:
    [[nodiscard]] void* data() const { return shown_.data; }
    /// A feed for prefetching, which approximates the addresses of the elements that come next.
    [[nodiscard]] Feed feed() const { return feed_; }

   private:
    friend Segments;
    explicit Array(const StridedNumbers& array);

    [[nodiscard]] int longest_segment(const Plan& plan, int begin) const;
    void open(int begin, int n);
    void store(int begin, int n) const;

    StridedNumbers array_;
    Numbers shown_;
    Feed feed_;
    bool is_copied_ = false;
    // nvcc mistranslates a placement new of a type that is aligned more strictly.
    alignas(std::max_align_t) std::byte room_[longest_strip * sizeof(double)];
  };

  Segments(StridedNumbers all_weights, StridedNumbers all_gradients, Plan plan);

  /// Starts the next segment, and returns where it ends.
  int open();
  void close();

  Array weights;
  Array gradient;

 private:
  Plan plan_;
  int begin_ = 0;
  int length_ = 0;
};

}  // namespace fusestep::detail
