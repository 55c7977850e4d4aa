// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/bytes/domains.hpp"
#include "hdf5/bytes/replacement.hpp"
#include "hdf5/bytes/slice.hpp"
#include "hdf5/catalog.hpp"
#include "hdf5/format/file_image.hpp"
#include "plan/lineage.hpp"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail::hdf5 {

/// A file, or with `keep` a folder of them, and how it is written.
struct Destination {
  std::string path{};
  std::optional<std::int64_t> keep{};
  std::int64_t writers = 0;
  Hints hints{};
  std::shared_ptr<Lineage> lineage{};  ///< for a folder
};

/// One save. Only rank 0 has the catalog, and the ranks' slices cover each of its arrays once. All
/// but the getters is collective and raises the same error on every rank.
class Writer {
 public:
  /// Lays the file out in memory, and creates it under a hidden name.
  Writer(std::shared_ptr<const Channel> ranks, Catalog catalog, const Destination& destination);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const Channel& ranks() const { return *ranks_; }
  [[nodiscard]] std::int64_t element_size(const Slice& slice) const {
    return image_.arrays[slice.array].element_size;
  }

  /// Throws the error again, with the file's path.
  [[noreturn]] void fail(const Error& error) const;

  /// Fills the file and gives it its name, once. It makes no call to HDF5, which is seldom built
  /// thread-safe, and so may run on a second thread if the ranks allow threads.
  void write(std::vector<Slice> slices);

 private:
  void create(const Destination& destination);
  void add_metadata(std::vector<Slice>& slices);
  /// Returns the file's digest.
  std::uint64_t write_checksums(const OutputFile* file,
                                const std::vector<std::uint64_t>& sums) const;

  std::shared_ptr<const Channel> ranks_;
  std::optional<std::int64_t> keep_;
  std::shared_ptr<Lineage> lineage_;
  std::string path_;
  /// Its last array spans the whole file. Ranks other than 0 have only `image_.arrays`.
  FileImage image_;
  Domains domains_;
  std::unique_ptr<Replacement> replacement_;  // on rank 0
  std::string partial_path_;
};

}  // namespace fusestep::detail::hdf5
