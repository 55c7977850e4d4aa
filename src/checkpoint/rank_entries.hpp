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

// Entries of which each rank has its own. A file has one's elements end to end, and their shapes.

namespace fusestep::detail {

/// Collective.
void add_rank_entries(const Channel& ranks, const Optimizers& optimizers,
                      const SaveOptions& options, Contents& contents);

/// How this rank takes its own from a file. The slices refer to this object.
class RankEntries {
 public:
  /// Throws unless the file has them for so many ranks, in their types.
  RankEntries(const Channel& ranks, const Optimizers& optimizers, const hdf5::EncodedCatalog& file,
              const LoadOptions& options);

  [[nodiscard]] std::vector<hdf5::Slice> shape_slices();
  /// Once those are filled. Throws if a View has another shape.
  void add_slices(std::vector<hdf5::Slice>& slices);
  /// Once these are.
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
