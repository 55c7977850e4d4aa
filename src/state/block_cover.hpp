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

// Checks that blocks cover an array exactly once, in time linear in their number.

namespace fusestep::detail {

/// A range of indices on each axis.
struct Block {
  std::int64_t axes = 0;
  std::array<Range, max_rank> ranges{};

  Block() = default;
  /// Empty `offsets` mean zeros.
  explicit Block(std::span<const std::int64_t> extents, std::span<const std::int64_t> offsets = {});

  /// If blocks cover a larger block exactly once, their fingerprints add up to its own, modulo
  /// 2^64. Otherwise the chance of that is less than one in a billion.
  [[nodiscard]] std::uint64_t fingerprint() const;
  [[nodiscard]] Block within(const Block& other) const;
};

/// An index that is not in exactly one block.
struct CoverFault {
  std::vector<std::int64_t> index;
  std::vector<std::size_t> blocks;  ///< those that have it
};

/// The first gap or overlap in row-major order, if there is any.
std::optional<CoverFault> find_cover_fault(const Block& whole, std::span<const Block> blocks);

/// The blocks that ranks hold. Ranks with equal `identities` hold one block together.
class HeldBlocks {
 public:
  HeldBlocks(std::span<const Block> by_rank, std::span<const std::uint64_t> identities);

  [[nodiscard]] bool is_first_holder(int rank) const;
  /// Describes the first gap or overlap, if any. `array` names `whole` in the text, which omits the
  /// last axis if `is_complex`. `if_twice` ends the text if one block has two identities.
  [[nodiscard]] std::optional<std::string> fault(const Block& whole, const std::string& array,
                                                 bool is_complex,
                                                 std::string_view if_twice = {}) const;

 private:
  std::vector<Block> blocks_;
  std::vector<int> first_holders_;
};

}  // namespace fusestep::detail
