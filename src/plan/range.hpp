// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <algorithm>
#include <cstdint>

namespace fusestep::detail {

/// The elements [begin, end).
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return end <= begin; }

  /// The elements that are also in `other`.
  [[nodiscard]] constexpr Range within(Range other) const {
    const std::int64_t first = std::max(begin, other.begin);
    return {.begin = first, .end = std::max(first, std::min(end, other.end))};
  }

  /// The `index`-th run of `length` elements; short or empty at the end.
  [[nodiscard]] constexpr Range slice(std::int64_t index, std::int64_t length) const {
    return {.begin = std::min(end, begin + index * length),
            .end = std::min(end, begin + (index + 1) * length)};
  }

  /// The `index`-th of `count` nearly equal parts.
  [[nodiscard]] constexpr Range part(std::int64_t index, std::int64_t count) const {
    const auto edge = [&](std::int64_t k) {
      return begin + size() / count * k + size() % count * k / count;
    };
    return {.begin = edge(index), .end = edge(index + 1)};
  }

  constexpr bool operator==(const Range&) const = default;
};

/// Arrays that lie side by side start on multiples of this: a whole 16-byte pack of any type.
inline constexpr std::int64_t pack_elements = 8;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return divide_up(value, unit) * unit;
}

}  // namespace fusestep::detail
