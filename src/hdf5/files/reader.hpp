// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/bytes/aggregation.hpp"
#include "hdf5/bytes/disk.hpp"
#include "hdf5/bytes/domains.hpp"
#include "hdf5/bytes/slice.hpp"
#include "hdf5/catalog.hpp"

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail::hdf5 {

/// An open checkpoint. Rank 0 alone reads the metadata, and a few ranks of each node the arrays.
/// Every member but the getters is collective and raises the same error on every rank. The error is
/// Damaged only if rank 0 has found the same fault twice.
class Reader {
 public:
  /// Verifies the catalog.
  Reader(const Channel& ranks, const std::string& path, Edits edits = Edits::refused);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  [[nodiscard]] const EncodedCatalog& catalog() const { return catalog_; }
  /// Frees the catalog's memory.
  void drop_catalog() { catalog_ = {}; }

  // Only rank 0 has these three.
  [[nodiscard]] std::int64_t version() const;
  [[nodiscard]] std::uint64_t digest() const;
  [[nodiscard]] const std::vector<std::uint64_t>& checksums() const;

  /// Checks every array against its checksum.
  void verify();
  /// Fills the slices, and checks that the bytes are those that `verify` saw. Call `verify` first.
  void read(const std::vector<Slice>& slices);

 private:
  struct Root;

  /// The part of an array that starts in a domain.
  struct Extent {
    std::size_t array;
    Range elements;
    std::uint64_t sum = 0;
  };

  void open_on_root(const std::string& path);
  void place_arrays(std::int64_t domain);
  [[nodiscard]] std::vector<Extent> extents_in(std::int64_t domain) const;
  /// Reads the extents to their places in the domain's `bytes`, and sets their sums.
  void read_extents(std::int64_t domain, std::vector<Extent>& extents, std::byte* bytes);
  [[nodiscard]] std::vector<std::uint64_t> sum_own_domains();
  /// For an array whose sum was wrong: throws Damaged if rank 0 finds that wrong sum again.
  void prove_damage(std::size_t array, std::uint64_t found);

  const Channel& ranks_;
  Edits edits_;
  std::optional<InputFile> file_;
  std::unique_ptr<Root> root_;
  EncodedCatalog catalog_;
  std::int64_t file_size_ = 0;
  /// By array number. Arrays that HDF5 must read for us get made-up addresses past the file's end.
  std::vector<StoredArray> arrays_;
  std::vector<std::size_t> by_address_;  // of the arrays that have elements
  Domains domains_;
  std::map<std::int64_t, std::vector<std::uint64_t>> verified_;  // by domain and extent
};

}  // namespace fusestep::detail::hdf5
