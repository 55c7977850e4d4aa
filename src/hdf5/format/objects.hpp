// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/format/source_file.hpp"

#include <cstdint>
#include <optional>
#include <string>

// Reading one attribute or dataset of a file, without trusting it. Each throws Unreadable for one
// of a form that checkpoints do not use.

namespace fusestep::detail::hdf5 {

inline constexpr std::string_view reading_metadata = "read its metadata";

/// Numbers and strings of other widths are converted, as h5py may have rewritten them.
Value read_attribute(const SourceFile& file, hid_t object, const std::string& name);

/// An array, or a long string.
struct Dataset {
  std::optional<ArrayType> array{};
  /// Where its elements start in the file. Empty if they are chunked or compact: HDF5 reads those.
  std::optional<std::int64_t> address{};
  std::string text{};
};

/// Throws unless this very file holds all of its elements.
Dataset describe_dataset(const SourceFile& file, hid_t dataset);

}  // namespace fusestep::detail::hdf5
