// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/replacement.hpp"
#include "hdf5/files/listing.hpp"
#include "plan/lineage.hpp"

#include <cstdint>
#include <filesystem>
#include <memory>

// Adds files named checkpoint-<number>.h5 to a folder, which several jobs may do at once, without
// locks.

namespace fusestep::detail::hdf5 {

/// Starts a file with a number above those of all others, whole or being written. May call HDF5.
std::unique_ptr<Replacement> start_checkpoint_in(const std::filesystem::path& path,
                                                 const Hints& hints, Lineage& lineage);
/// Gives the file its final name, and removes the run's checkpoints beyond the `keep` newest.
void commit_checkpoint(Replacement& file, Summary summary, std::int64_t keep, Lineage& lineage);

}  // namespace fusestep::detail::hdf5
