// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/replacement.hpp"

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

// A folder of files named checkpoint-<number>.h5, which several jobs may use at once, without
// locks. Other files in it are left alone.

namespace fusestep::detail::hdf5 {

/// The newest first; none if the folder does not exist.
std::vector<std::string> list_checkpoints(const std::string& folder);

/// Starts a file with a number above those of all others, whole or being written.
std::unique_ptr<Replacement> start_checkpoint_in(const std::filesystem::path& folder,
                                                 const Hints& hints);
/// Gives the file its final name, and removes the usable checkpoints beyond the `keep` newest. One
/// that cannot be removed stays until the next save.
void commit_checkpoint(Replacement& file, std::int64_t keep);

/// Records whether a load could use this file, if it is a numbered checkpoint. An unusable one does
/// not count towards `keep`, and is never removed.
void note_usable(const std::filesystem::path& path, bool is_usable);

}  // namespace fusestep::detail::hdf5
