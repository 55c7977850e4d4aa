// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/disk.hpp"

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <unordered_map>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A file of which memory holds the pages that were used. The others are those of `source`, which
/// is never written, or without one zeros.
class SparseImage {
 public:
  explicit SparseImage(InputFile* source = nullptr);

  /// As far as it was written, or as far as the source goes.
  [[nodiscard]] std::int64_t end() const { return end_; }

  /// With `keeps`, these bytes of the source need never be read again.
  void read(std::int64_t address, std::span<std::byte> bytes, bool keeps = false);
  void write(std::int64_t address, std::span<const std::byte> bytes);

  std::int64_t size = 0;  ///< that HDF5 has allotted
  /// The latest failure of the source or of memory, which HDF5 would report as any other.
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
