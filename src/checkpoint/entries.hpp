// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/contents.hpp"
#include "comm/channel.hpp"
#include "plan/layout.hpp"

#include <fusestep/checkpoint.hpp>

#include <optional>
#include <string>
#include <vector>

// The values and Views that the caller saves with the optimizers. For per-rank entries, see
// rank_entries.hpp.

namespace fusestep::detail {

inline std::string entry_context(const std::string& name) { return "entry " + quote(name) + ": "; }

/// One of the caller's Views.
struct EntryView {
  /// Throws unless it is within reach and, to be loaded, writable.
  EntryView(const Optimizers& optimizers, const std::string& name, const AnyView& view,
            const std::map<std::string, Piece>& pieces, bool is_loaded);

  Layout layout;
  std::optional<PieceEntry> piece;
  hdf5::ArrayType array;  ///< all of it, if the View is a piece
  hdf5::Slice slice;      ///< all of the View
};

/// Both check the entries, and return the lines on which ranks must agree. They wait for the work
/// that may use the Views.
std::string describe_entries(const Optimizers& optimizers, const SaveOptions& options);
std::string describe_entries(const Optimizers& optimizers, const LoadOptions& options);

/// Adds the entries that all ranks share, and those held in pieces, to `contents`. Collective.
void add_entries(const Channel& ranks, const Optimizers& optimizers, const SaveOptions& options,
                 Contents& contents);
/// The slices that load the shared Views and the pieces. Throws if they do not match the file.
std::vector<hdf5::Slice> entry_slices(const Optimizers& optimizers,
                                      const hdf5::EncodedCatalog& file, const LoadOptions& options);

}  // namespace fusestep::detail
