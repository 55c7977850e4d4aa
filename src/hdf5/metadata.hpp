// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"
#include "hdf5/hdf5.hpp"

#include <cstdint>
#include <vector>

// Reading a file's metadata without trusting it.

namespace fusestep::detail::hdf5 {

struct Metadata {
  Catalog catalog{};
  std::vector<std::uint64_t> checksums{};  ///< what each array's elements must sum to
};

/// The format's version. Throws if the file is not a checkpoint.
std::int64_t read_version(const SharedFile& file);

/// Reads and verifies all but the arrays' elements. Local.
Metadata read_metadata(const SharedFile& file);

/// Throws unless the elements of `dataset` lie in this file, and are those of `expected`.
void require_array(const SharedFile& file, hid_t dataset, const ArrayType& expected);

}  // namespace fusestep::detail::hdf5
