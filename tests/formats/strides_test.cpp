// SPDX-License-Identifier: Apache-2.0
#include "formats/strides.hpp"
#include "formats/panels.hpp"
#include "support/numbers.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

namespace fusestep::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

/// Part of a padded array whose axes lie in any order. Some run backwards, and some may repeat.
struct Drawn {
  detail::Strides strides;
  std::vector<std::int64_t> offsets{0};  ///< of each element, from the lowest

  Drawn(Random& random, bool may_repeat) {
    const auto below = [&](std::size_t end) {
      return static_cast<std::int64_t>(random.below(end));
    };
    const std::size_t axes = 1 + random.below(4);
    std::vector<std::int64_t> extents(axes), steps(axes);
    std::vector<std::size_t> order(axes);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t k = 1; k < axes && random.chance(0.5); ++k)
      std::swap(order[k], order[random.below(k)]);
    std::int64_t step = random.chance(0.6) ? 1 : 2 + below(4);
    for (const std::size_t axis : order) {
      extents[axis] = random.chance(0.4) ? 2 + below(3)
                                         : 2 + below(axes == 4   ? 10
                                                     : axes == 3 ? 22
                                                                 : 150);
      steps[axis] = may_repeat && random.chance(0.2) ? 0 : random.chance(0.1) ? -step : step;
      step *= steps[axis] == 0 ? 1 : extents[axis] + below(2) * below(5);
    }
    for (std::size_t axis = 0; axis < axes; ++axis) {
      strides.append(extents[axis], steps[axis]);
      const std::size_t more = offsets.size() * (extents[axis] - 1);
      for (std::size_t i = 0; i < more; ++i) offsets.push_back(offsets[i] + steps[axis]);
    }
    const std::int64_t lowest = std::ranges::min(offsets);
    for (std::int64_t& offset : offsets) offset -= lowest;
  }
};

Bytes drawn_bytes(Random& random, std::int64_t count) {
  Bytes bytes(count);
  for (std::size_t i = 0, start = random.below(251); i < bytes.size(); ++i)
    bytes[i] = static_cast<std::uint8_t>((start + i) % 251);
  return bytes;
}

TEST_CASE("Gathering and scattering agree with a list of offsets, in any layout", "[formats]") {
  const std::int64_t size = GENERATE(1, 2, 4, 8);
  Random random(static_cast<unsigned>(size));
  int crossed = 0;
  for (int trial = 0; trial < 200; ++trial) {
    CAPTURE(size, trial);
    const bool writes = trial % 2 == 0;
    const Drawn array(random, !writes);
    const std::int64_t total = std::ssize(array.offsets);
    Bytes memory = drawn_bytes(random, (std::ranges::max(array.offsets) + 1) * size);
    Bytes expected = memory;
    void* origin = &memory[array.offsets[0] * size];
    std::optional<detail::PanelScope> panels;
    if (trial % 8 < 6) panels.emplace(1 + random.below(2 * total));
    crossed += panels && array.strides.crossed_axis() != 0 ? 1 : 0;

    for (std::int64_t first = 0, count = 0; first < total; first += count) {
      count = std::min<std::int64_t>(total - first, 1 + random.below(700));
      const auto gathers_expected = [&] {
        Bytes room(count * size), listed;
        const auto* found = static_cast<const std::uint8_t*>(
            gather(array.strides, origin, size, first, count, room.data()));
        for (std::int64_t i = 0; i < count * size; ++i)
          listed.push_back(expected[array.offsets[first + i / size] * size + i % size]);
        return std::equal(listed.begin(), listed.end(), found);
      };
      REQUIRE(gathers_expected());
      if (!writes) continue;
      const Bytes values = drawn_bytes(random, count * size);
      scatter(array.strides, origin, size, first, count, values.data());
      for (std::int64_t i = 0; i < count * size; ++i)
        expected[array.offsets[first + i / size] * size + i % size] = values[i];
      REQUIRE(gathers_expected());
    }
    REQUIRE((memory == expected));
  }
  CHECK(crossed >= 10);
}

}  // namespace
}  // namespace fusestep::test
