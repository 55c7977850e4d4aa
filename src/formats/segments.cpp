// SPDX-License-Identifier: Apache-2.0
#include "formats/segments.hpp"

#include <algorithm>

namespace fusestep::detail {

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): `room_` is written before it is read
Segments::Array::Array(const StridedNumbers& array)
    : array_(array.exists() ? array : array.numbers_),
      shown_(array.numbers_),
      feed_(shown_.feed()) {}

inline int Segments::Array::longest_segment(const Plan& plan, int begin) const {
  constexpr std::int64_t long_row = 128;
  if (array_.is_dense()) return plan.size;
  const Strides::Axis& row = array_.strides_->axes[0];
  if (!plan.follows_rows || row.stride != 1 || row.extent < long_row) return longest_strip;
  const std::int64_t index = array_.first_ + begin;
  return static_cast<int>(
      std::min<std::int64_t>((row.quotient(index) + 1) * row.extent - index, plan.size));
}

inline void Segments::Array::open(int begin, int n) {
  if (array_.is_dense()) return;
  const std::int64_t bytes = size_of(shown_.type);
  const void* found =
      gather(*array_.strides_, array_.numbers_.data, bytes, array_.first_ + begin, n, room_);
  is_copied_ = found == room_;
  shown_.data = const_cast<void*>(beyond(found, -begin * bytes));
  feed_ = is_copied_ ? Feed{room_, 0} : shown_.feed();
}

inline void Segments::Array::store(int begin, int n) const {
  if (!is_copied_) return;
  scatter(*array_.strides_, array_.numbers_.data, size_of(shown_.type), array_.first_ + begin, n,
          room_);
}

Segments::Segments(StridedNumbers all_weights, StridedNumbers all_gradients, Plan plan)
    : weights(all_weights), gradient(all_gradients), plan_(plan) {}

int Segments::open() {
  length_ = std::min({plan_.size - begin_, weights.longest_segment(plan_, begin_),
                      gradient.longest_segment(plan_, begin_)});
  weights.open(begin_, length_);
  gradient.open(begin_, length_);
  return begin_ + length_;
}

void Segments::close() {
  if (plan_.writes_weights) weights.store(begin_, length_);
  begin_ += length_;
}

}  // namespace fusestep::detail
