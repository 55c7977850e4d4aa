// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/sparse_image.hpp"
#include "hdf5/format/hdf5.hpp"

namespace fusestep::detail::hdf5 {

/// An HDF5 file driver for `image`. HDF5's core driver would also allocate the gaps between the
/// metadata, which are as large as the checkpoint. Its other drivers pad a short read with zeros.
class MemoryDriver {
 public:
  explicit MemoryDriver(SparseImage& image);

  /// File access properties that select it.
  [[nodiscard]] hid_t access() const { return *access_; }

 private:
  Handle driver_;
  Handle access_;
};

}  // namespace fusestep::detail::hdf5
