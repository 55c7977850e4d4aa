// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/range.hpp"

#include <fusestep/data_type.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Whether blocks cover an array once, in time that grows only as their number does.

namespace fusestep::detail {

/// A range of indices on each axis.
struct Block {
  std::int64_t axes = 0;
  std::array<Range, max_rank> ranges{};

  Block() = default;
  /// No `offsets` are zeros.
  explicit Block(std::span<const std::int64_t> extents, std::span<const std::int64_t> offsets = {});

  /// Those of blocks add up, modulo 2^64, to that of the block that they cover once. Otherwise they
  /// do so only by a chance of less than one in a billion.
  [[nodiscard]] std::uint64_t fingerprint() const;
  [[nodiscard]] Block within(const Block& other) const;
};

/// An index that is not in exactly one block.
struct CoverFault {
  std::vector<std::int64_t> index;
  std::vector<std::size_t> blocks;  ///< those that have it
};

/// The first in row-major order, if there is any.
std::optional<CoverFault> find_cover_fault(const Block& whole, std::span<const Block> blocks);

/// The blocks that ranks hold. Ranks with equal `identities` hold one block together.
class HeldBlocks {
 public:
  HeldBlocks(std::span<const Block> by_rank, std::span<const std::uint64_t> identities);

  [[nodiscard]] bool is_first_holder(int rank) const;
  /// The first gap or overlap in words, or nothing. `array` describes `whole`, whose last axis is
  /// left unsaid if `is_complex`. `if_twice` is said of a block that has two identities.
  [[nodiscard]] std::optional<std::string> fault(const Block& whole, const std::string& array,
                                                 bool is_complex,
                                                 std::string_view if_twice = {}) const;

 private:
  std::vector<Block> blocks_;
  std::vector<int> first_holders_;
};

}  // namespace fusestep::detail
