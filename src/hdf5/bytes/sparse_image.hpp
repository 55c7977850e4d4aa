// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/disk.hpp"

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <unordered_map>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A file image that keeps only its used pages in memory. The other pages read as those of
/// `source`, which is never written, or as zeros if there is no source.
class SparseImage {
 public:
  explicit SparseImage(InputFile* source = nullptr);

  /// As far as it was written, or as far as the source goes.
  [[nodiscard]] std::int64_t end() const { return end_; }

  /// With `keeps`, the pages stay in memory, so they are not read from the source again.
  void read(std::int64_t address, std::span<std::byte> bytes, bool keeps = false);
  void write(std::int64_t address, std::span<const std::byte> bytes);

  std::int64_t size = 0;  ///< the bytes that HDF5 has allocated in the file
  /// The latest failure to read the source or to allocate. It is kept here because HDF5's own
  /// report would not tell it from damage.
  std::exception_ptr fault;

 private:
  void read_source(std::int64_t address, std::span<std::byte> bytes) const;
  std::byte* page_at(std::int64_t number);

  InputFile* source_;
  std::int64_t end_;
  std::int64_t page_size_;
  std::unordered_map<std::int64_t, std::vector<std::byte>> pages_;
};

}  // namespace fusestep::detail::hdf5
