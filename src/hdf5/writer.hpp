// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/catalog.hpp"
#include "hdf5/disk.hpp"
#include "hdf5/file_image.hpp"
#include "hdf5/slice.hpp"

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A file, or with `keep` a folder of them.
struct Destination {
  std::string path{};
  std::optional<std::int64_t> keep{};
};

/// One save. All ranks list the same arrays, and their slices cover each once; the attributes are
/// rank 0's. All but the getters is collective and raises the same error on every rank.
class Writer {
 public:
  /// Lays the file out in memory.
  Writer(std::shared_ptr<const Channel> ranks, const Catalog& catalog, std::int64_t version,
         const Destination& destination);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const Channel& ranks() const { return *ranks_; }
  [[nodiscard]] std::int64_t element_size(const Slice& slice) const {
    return size_of(arrays_.at(slice.path).element);
  }

  /// Fills the file and gives it its name; several ranks do so through parallel HDF5.
  void write(const std::vector<Slice>& slices) const;

  /// Throws unless `write_without_hdf5` may run on a second thread. Local.
  void require_threads() const;
  /// The same file, written at the addresses that HDF5 chose. HDF5 is seldom built thread-safe,
  /// and the program may be using it meanwhile.
  void write_without_hdf5(const std::vector<Slice>& slices) const;

 private:
  using ArrayWriter =
      std::function<Tiler::Transfer(const std::string& path, const ListedArray& array)>;

  void replace_file(
      const std::function<void(const std::string& partial, const DiskFile& file)>& fill) const;
  void fill_through_hdf5(const std::vector<Slice>& slices, const std::string& partial,
                         const DiskFile& plain) const;
  void fill_directly(const std::vector<Slice>& slices, const DiskFile& file) const;
  [[nodiscard]] std::int64_t address_of(const ListedArray& array, std::int64_t element) const {
    return static_cast<std::int64_t>(image_.addresses[array.index]) +
           element * size_of(array.element);
  }
  [[nodiscard]] bool needs_mpi_io() const;
  void store_all(const std::vector<Slice>& slices, const ArrayWriter& store) const;

  std::shared_ptr<const Channel> ranks_;
  ArrayList arrays_;
  std::optional<std::int64_t> keep_;
  std::string path_;
  std::string absolute_path_;  // the program may change its folder before a thread writes
  FileImage image_;            // other ranks have the addresses alone
};

}  // namespace fusestep::detail::hdf5
