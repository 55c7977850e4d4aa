// SPDX-License-Identifier: Apache-2.0
#include "state/block_cover.hpp"
#include "support/array.hpp"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

using detail::Block;
using detail::Range;

TEST_CASE("The first gap or overlap among blocks is the one that counting finds", "[state]") {
  Random random(1);
  const Block whole(Shape{4, 5, 3});
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Block> blocks{whole};
    for (int cut = 0; cut < 6; ++cut) {
      Block& first = blocks[random.below(blocks.size())];
      Block second = first;
      const std::size_t axis = random.below(3);
      Range& range = first.ranges.at(axis);
      second.ranges.at(axis).begin = range.end =
          range.begin + static_cast<std::int64_t>(random.below(range.size() + 1));
      blocks.push_back(second);
    }
    if (trial % 3 != 0) {
      Range& range = blocks[random.below(blocks.size())].ranges.at(random.below(3));
      range.end = std::clamp<std::int64_t>(range.end + (trial % 3 == 1 ? 1 : -1), range.begin,
                                           std::max<std::int64_t>(3, range.end));
    }

    std::optional<detail::CoverFault> expected;
    for (std::int64_t cell = 0; cell < 60 && !expected; ++cell) {
      detail::CoverFault here{{cell / 15, cell / 3 % 5, cell % 3}, {}};
      for (std::size_t k = 0; k < blocks.size(); ++k) {
        const auto has = [&](int axis) {
          return blocks[k].ranges.at(axis).begin <= here.index[axis] &&
                 here.index[axis] < blocks[k].ranges.at(axis).end;
        };
        if (has(0) && has(1) && has(2)) here.blocks.push_back(k);
      }
      if (here.blocks.size() != 1) expected = here;
    }
    const detail::CoverFault found = find_cover_fault(whole, blocks).value_or(detail::CoverFault{});
    REQUIRE(found.index == expected.value_or(detail::CoverFault{}).index);
    REQUIRE(found.blocks == expected.value_or(detail::CoverFault{}).blocks);
  }
}

TEST_CASE("One wrong edge is found among 16,384 blocks of a trillion cells", "[state]") {
  const Block whole(Shape{10'000, 10'000, 10'000});
  std::vector<Block> blocks(16'384, whole);
  for (std::int64_t k = 0; Block& block : blocks) {
    block.ranges = {whole.ranges[0].part(k / 512, 32), whole.ranges[1].part(k / 16 % 32, 32),
                    whole.ranges[2].part(k % 16, 16)};
    ++k;
  }
  CHECK(!find_cover_fault(whole, blocks));
  ++blocks[16 * 512 + 8 * 16].ranges[2].end;
  const detail::CoverFault fault = find_cover_fault(whole, blocks).value_or(detail::CoverFault{});
  CHECK(fault.index == Shape{5000, 2500, 625});
  CHECK(fault.blocks == std::vector<std::size_t>{16 * 512 + 8 * 16, 16 * 512 + 8 * 16 + 1});
}

}  // namespace
}  // namespace fusestep::test
