// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/files/listing.hpp"
#include "plan/lineage.hpp"

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// Several runs may use one folder, in turn or at once. The labels in it tell whose files are whose.

namespace fusestep::detail::hdf5 {

/// The files that a load should try, the newest first. If ranks of one job have saved different
/// states here, they are this rank's. Throws if it cannot tell which those are.
std::vector<std::string> files_to_load(const std::string& folder);

/// After a load of all that a file holds: the run now descends from that file.
void descend_from(Lineage& lineage, const std::filesystem::path& file, std::uint64_t digest,
                  std::int64_t version);
/// Keeps a damaged file from being counted or removed, even if this run wrote it.
void disown(Lineage& lineage, const std::filesystem::path& file);

/// Before a save: finds the run's ancestors in the folder, labels those that lack a label, and
/// notes those that the user has overwritten. It may call HDF5.
void find_ancestors(Lineage& lineage, const std::filesystem::path& folder);
/// Labels a file that is about to get this name. Without room for a label, it is never removed.
Label add_label(Lineage& lineage, const std::filesystem::path& file, Summary summary);
/// Once the file has its name.
void note_written(Lineage& lineage, const std::filesystem::path& folder, const Label& label);
/// Removes the run's checkpoints beyond the `keep` newest. One that cannot be removed stays until
/// the next save.
void prune(Lineage& lineage, const std::filesystem::path& folder, std::int64_t keep);

}  // namespace fusestep::detail::hdf5
