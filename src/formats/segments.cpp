// SPDX-License-Identifier: Apache-2.0
#include "formats/segments.hpp"

#include <algorithm>

namespace fusestep::detail {

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): `room_` is written before it is read
Segments::Array::Array(const StridedNumbers& array)
    : shown_(array.numbers_),
      feed_(shown_.feed()),
      origin_(shown_.data),
      strides_(array.exists() ? array.strides_ : nullptr),
      first_(array.first_) {
  if (strides_ != nullptr) cursor_.advance(*strides_, 0, first_);
}

inline int Segments::Array::longest_segment(const Plan& plan) const {
  constexpr std::int64_t long_row = 32;
  if (strides_ == nullptr) return plan.size;
  const Strides::Axis& row = strides_->axes[0];
  if (!plan.follows_rows || row.stride != 1 || row.extent < long_row) return plan.strip;
  return static_cast<int>(std::min<std::int64_t>(cursor_.left_in_row, plan.size));
}

inline void Segments::Array::open(int begin, int n) {
  if (strides_ == nullptr) return;
  const std::int64_t bytes = size_of(shown_.type);
  const std::int64_t stride = strides_->axes[0].stride;
  feed_ = {beyond(origin_, (cursor_.offset - begin * stride) * bytes), stride * bytes};
  is_copied_ = stride != 1 || n > cursor_.left_in_row;
  if (is_copied_) gather(*strides_, origin_, bytes, first_ + begin, n, room_);
  shown_.data = const_cast<void*>(is_copied_ ? beyond(room_, -begin * bytes) : feed_.start);
}

inline void Segments::Array::close(int begin, int n, bool was_written) {
  if (strides_ == nullptr) return;
  if (is_copied_ && was_written) {
    scatter(*strides_, origin_, size_of(shown_.type), first_ + begin, n, room_);
  }
  cursor_.advance(*strides_, n, first_ + begin + n);
}

Segments::Segments(StridedNumbers all_weights, StridedNumbers all_gradients, Plan plan)
    : weights(all_weights), gradient(all_gradients), plan_(plan) {}

int Segments::open() {
  length_ = std::min(
      {plan_.size - begin_, weights.longest_segment(plan_), gradient.longest_segment(plan_)});
  weights.open(begin_, length_);
  gradient.open(begin_, length_);
  return begin_ + length_;
}

void Segments::close() {
  weights.close(begin_, length_, plan_.writes_weights);
  gradient.close(begin_, length_, false);
  begin_ += length_;
}

}  // namespace fusestep::detail
