// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/contents.hpp"
#include "checkpoint/entries.hpp"
#include "comm/channel.hpp"

#include <fusestep/checkpoint.hpp>

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

// Per-rank entries. For each, a file holds all ranks' elements end to end, and each rank's shape.

namespace fusestep::detail {

/// Collective.
void add_rank_entries(const Channel& ranks, const Optimizers& optimizers,
                      const SaveOptions& options, Contents& contents);

/// Loads this rank's per-rank entries from a file. The slices refer to this object.
class RankEntries {
 public:
  /// Throws unless the file has each entry, for this number of ranks and as the same kind (value or
  /// View).
  RankEntries(const Channel& ranks, const Optimizers& optimizers, const hdf5::EncodedCatalog& file,
              const LoadOptions& options);

  [[nodiscard]] std::vector<hdf5::Slice> shape_slices();
  /// Call once the `shape_slices` are filled. Throws if an entry's type or shape differs.
  void add_slices(std::vector<hdf5::Slice>& slices);
  /// Call once the slices from `add_slices` are filled.
  void add_values(std::map<std::string, Value>& values);

 private:
  struct Entry {
    std::string name;
    hdf5::Node shapes;
    hdf5::Node elements;
    std::optional<EntryView> view{};
    Value value{};                        ///< unless there is a View
    std::vector<std::int64_t> extents{};  ///< by rank and axis
  };

  const Channel& ranks_;
  std::list<Entry> entries_;
};

}  // namespace fusestep::detail
