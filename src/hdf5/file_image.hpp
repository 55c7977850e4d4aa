// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/catalog.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A file in memory that is mostly zeros.
struct SparseImage {
  static constexpr std::size_t page_size = 512;
  std::map<std::int64_t, std::array<std::byte, page_size>> pages{};  ///< by address
  std::int64_t size = 0;
};

/// A whole HDF5 file whose arrays are still to be filled.
struct FileImage {
  SparseImage bytes{};
  /// Where each array starts, by ListedArray::index, and then the table of checksums.
  std::vector<std::uint64_t> addresses{};
  std::uint64_t catalog_checksum = 0;
};

/// Has HDF5 lay the file out in memory. It thus never meets a full disk while it has metadata to
/// write, after which it can neither close the file nor exit.
FileImage build_file_image(const Catalog& catalog, std::int64_t version);

}  // namespace fusestep::detail::hdf5
