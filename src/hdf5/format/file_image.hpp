// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/aggregation.hpp"
#include "hdf5/bytes/sparse_image.hpp"
#include "hdf5/catalog.hpp"

#include <cstddef>
#include <cstdint>
#include <vector>

// HDF5 writes only to memory. It thus never meets a full disk while it has metadata to write, after
// which it can neither close the file nor exit.

namespace fusestep::detail::hdf5 {

/// A whole HDF5 file whose arrays are still to be filled.
struct FileImage {
  SparseImage bytes = SparseImage();
  std::vector<StoredArray> arrays{};  ///< by Node::number, and then the table of checksums
  std::vector<std::size_t> listed{};  ///< the arrays' numbers, in the table's order
  std::uint64_t catalog_checksum = 0;
};

FileImage build_file_image(Catalog catalog);

/// Gives the image of an existing file the checksums of this catalog, and of its arrays in order.
void replace_checksums(SparseImage& image, Catalog catalog, std::vector<std::uint64_t> sums);

}  // namespace fusestep::detail::hdf5
