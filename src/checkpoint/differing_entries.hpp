// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/contents.hpp"
#include "comm/channel.hpp"

#include <fusestep/checkpoint.hpp>

#include <optional>
#include <string>
#include <vector>

// Entries that the caller has not listed in `per_rank`, and that differ between the ranks all the
// same. A file has rank 0's as shared entries, and every rank's as per-rank entries.

namespace fusestep::detail {

/// The per-rank entry in which each rank has all those of its values that are not rank 0's.
inline constexpr const char* own_values_entry = "fusestep.own_values";

/// Collective.
void add_differing_entries(const Channel& ranks, const Optimizers& optimizers,
                           const SaveOptions& options, Contents& contents);

/// The part of a load that takes them.
class DifferingEntries {
 public:
  DifferingEntries(const Channel& ranks, const hdf5::EncodedCatalog& file, LoadOptions options);

  /// The caller's options, with those entries in `per_rank` that each rank can have for itself.
  [[nodiscard]] const LoadOptions& options() const { return options_; }
  void add_slices(std::vector<hdf5::Slice>& slices);
  /// Call once `result.values` has the per-rank values. Collective.
  void complete(LoadResult& result) const;

 private:
  const Channel& ranks_;
  LoadOptions options_;
  std::vector<std::string> from_first_rank_;
  /// All ranks' own values, if they are for another number of ranks.
  std::optional<hdf5::Node> others_;
  std::string bytes_of_others_;
};

}  // namespace fusestep::detail
