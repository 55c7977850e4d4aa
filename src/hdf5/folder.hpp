// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <string>
#include <vector>

// A folder of files named checkpoint-<number>.h5. Other files in it are left alone.

namespace fusestep::detail::hdf5 {

/// The newest first; none if the folder does not exist.
std::vector<std::string> list_checkpoints(const std::string& folder);

/// The path that follows the newest.
std::string next_checkpoint(const std::string& folder);

/// Removes all but the `keep` newest. What cannot be removed stays for the next time.
void prune_checkpoints(const std::string& folder, std::int64_t keep);

}  // namespace fusestep::detail::hdf5
