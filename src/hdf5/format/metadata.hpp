// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"
#include "hdf5/format/source_file.hpp"

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

// Reads a file's catalog, addresses and checksums: all of FuseStep's data but the arrays' elements.

namespace fusestep::detail::hdf5 {

/// Ends the error for a wrong checksum.
inline constexpr std::string_view altered =
    "the file is damaged or was altered; after a deliberate edit, fusestep-inspect --reseal writes "
    "a copy that loads";

struct Metadata {
  std::int64_t version = 0;
  Catalog catalog{};                                     ///< arrays are numbered in its order
  std::vector<std::optional<std::int64_t>> addresses{};  ///< by array, as Dataset has them
  /// What each array's elements must sum to; nothing if edits are accepted.
  std::vector<std::uint64_t> checksums{};
  std::uint64_t digest = 0;  ///< see `digest_of`
};

/// Throws as `blaming_file` does.
Metadata read_metadata(SourceFile& file, Edits edits);

}  // namespace fusestep::detail::hdf5
