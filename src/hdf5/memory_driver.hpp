// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/file_image.hpp"
#include "hdf5/hdf5.hpp"

namespace fusestep::detail::hdf5 {

/// An HDF5 file driver that keeps what is written in `image`. HDF5's own core driver would also
/// allocate the room between, which is the size of the checkpoint.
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
