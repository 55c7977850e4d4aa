// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/range.hpp"

#include <fusestep/data_type.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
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

}  // namespace fusestep::detail
