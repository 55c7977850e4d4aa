// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

// MPI-IO's hints. MPI creates the file with them, as it knows how each file system takes a layout.

namespace fusestep::detail::hdf5 {

using Hints = std::map<std::string, std::string>;

/// Throws for a hint that MPI would abort on, or that should be a number and is not.
void check_hints(const Hints& hints);
std::optional<std::int64_t> number_among(const Hints& hints, const std::string& key);

/// Creates the file through MPI-IO. Returns false, and leaves no file, if there are no hints or if
/// MPI could not be used or failed.
bool create_with_hints(const std::filesystem::path& path, const Hints& hints);

}  // namespace fusestep::detail::hdf5
