// SPDX-License-Identifier: Apache-2.0
#include "state/block_cover.hpp"

#include "formats/hash.hpp"
#include "plan/layout.hpp"

#include <algorithm>
#include <set>

namespace fusestep::detail {
namespace {

bool is_covered(const Block& region, std::span<const Block> blocks) {
  std::uint64_t sum = 0;
  for (const Block& block : blocks) sum += block.within(region).fingerprint();
  return sum == region.fingerprint();
}

}  // namespace

Block::Block(std::span<const std::int64_t> extents, std::span<const std::int64_t> offsets)
    : axes(std::ssize(extents)) {
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    const std::int64_t begin = offsets.empty() ? 0 : offsets[axis];
    ranges.at(axis) = {begin, begin + extents[axis]};
  }
}

// A signed sum over the block's corners. Where two blocks meet, their corners cancel.
std::uint64_t Block::fingerprint() const {
  std::uint64_t product = 1;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const auto edge = [axis](std::int64_t index) {
      return scramble(scramble(static_cast<std::uint64_t>(axis)) +
                      static_cast<std::uint64_t>(index));
    };
    const Range& range = ranges.at(axis);
    product *= range.empty() ? 0 : edge(range.end) - edge(range.begin);
  }
  return product;
}

Block Block::within(const Block& other) const {
  Block common = *this;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    common.ranges.at(axis) = ranges.at(axis).within(other.ranges.at(axis));
  }
  return common;
}

std::optional<CoverFault> find_cover_fault(const Block& whole, std::span<const Block> blocks) {
  if (is_covered(whole, blocks)) return std::nullopt;
  CoverFault fault;
  // Bisect: if a region has a fault, so has one of its halves.
  Block region = whole;
  for (Range& range : std::span(region.ranges).first(static_cast<std::size_t>(whole.axes))) {
    while (range.size() > 1) {
      const Range both = range;
      range = both.part(0, 2);
      if (is_covered(region, blocks)) range = both.part(1, 2);
    }
    fault.index.push_back(range.begin);
  }
  for (std::size_t k = 0; k < blocks.size(); ++k) {
    if (blocks[k].within(region).fingerprint() != 0) fault.blocks.push_back(k);
  }
  return fault;
}

HeldBlocks::HeldBlocks(std::span<const Block> by_rank, std::span<const std::uint64_t> identities) {
  std::set<std::uint64_t> seen;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    if (!seen.insert(identities[rank]).second) continue;
    blocks_.push_back(by_rank[rank]);
    first_holders_.push_back(static_cast<int>(rank));
  }
}

bool HeldBlocks::is_first_holder(int rank) const {
  return std::ranges::binary_search(first_holders_, rank);
}

std::optional<std::string> HeldBlocks::fault(const Block& whole, const std::string& array,
                                             bool is_complex, std::string_view if_twice) const {
  std::optional<CoverFault> found = find_cover_fault(whole, blocks_);
  if (!found) return std::nullopt;
  if (is_complex) found->index.pop_back();
  const std::string place = "index " + to_text(found->index) + " of " + array;
  if (found->blocks.size() < 2) {
    return "no rank's piece has " + place + ", expected pieces that leave no gap";
  }
  const std::size_t a = found->blocks[0];
  const std::size_t b = found->blocks[1];
  std::string text = "the pieces of ranks " + std::to_string(first_holders_[a]) + " and " +
                     std::to_string(first_holders_[b]);
  if (blocks_[a].fingerprint() == blocks_[b].fingerprint()) return text.append(if_twice);
  return text + " overlap at " + place +
         ", expected pieces that are either apart or the very same block";
}

}  // namespace fusestep::detail
