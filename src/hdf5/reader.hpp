// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "hdf5/catalog.hpp"
#include "hdf5/slice.hpp"

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace fusestep::detail::hdf5 {

/// An open checkpoint. All but the getters is collective, the destructor too, and raises the same
/// error on every rank: Damaged, unless the file is of a newer format or the machine failed.
class Reader {
 public:
  /// Verifies the catalog.
  Reader(const Channel& ranks, const std::string& path);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }

  /// Of the file's format. Only rank 0 has it.
  [[nodiscard]] std::int64_t version() const { return version_; }

  /// Checks every array against its checksum, each rank taking an equal share of the bytes.
  void verify() const;
  /// Fills the slices, and checks what was read. Together the ranks' slices cover each array that
  /// they touch a whole number of times.
  void read(const std::vector<Slice>& slices) const;

 private:
  /// This rank's part of all arrays, read only for their checksums.
  [[nodiscard]] std::vector<Slice> even_share() const;

  struct Open;

  const Channel& ranks_;
  std::unique_ptr<Open> open_;
  std::int64_t version_ = 0;
  Catalog catalog_;
  ArrayList arrays_;
  std::vector<std::uint64_t> checksums_;
};

}  // namespace fusestep::detail::hdf5
