// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

namespace fusestep::detail {

/// One checkpoint of a folder. A number may be used again, so the contents count too.
struct CheckpointId {
  std::string number{};
  std::uint64_t digest = 0;

  bool operator==(const CheckpointId&) const = default;
  bool operator<(const CheckpointId& other) const {
    return number != other.number ? number < other.number : digest < other.digest;
  }
};

/// The checkpoints that a run has written or descends from, which are the only ones that it may
/// remove. Rank 0 keeps this, and hdf5/files/labels.hpp carries it from one job to the next.
struct Lineage {
  struct InFolder {
    std::optional<CheckpointId> latest{};
    std::set<CheckpointId> written{};
    std::set<std::string> overwritten{};  ///< the numbers of its files that now hold something else
  };
  /// The file from which the run has resumed.
  struct Origin {
    std::string folder{};
    CheckpointId id{};
    std::uint64_t generation = 0;
    bool is_from_earlier_release = false;
  };

  std::mutex mutex;              ///< a save in the background ends on another thread
  std::uint64_t run = 0;         ///< 0 before the first save; a load inherits it
  std::uint64_t generation = 0;  ///< the saves of this run and its ancestors, to all folders
  std::optional<Origin> origin;
  std::map<std::string, InFolder> folders;  ///< by canonical path
};

}  // namespace fusestep::detail
