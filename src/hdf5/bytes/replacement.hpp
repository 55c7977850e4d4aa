// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/disk.hpp"
#include "hdf5/bytes/striping.hpp"

#include <filesystem>
#include <string>

namespace fusestep::detail::hdf5 {

/// A hidden file beside its target. It either replaces the target atomically or is removed.
class Replacement {
 public:
  /// Follows links to the target, and removes what killed saves to it have left.
  explicit Replacement(const std::filesystem::path& target, const Hints& hints = {});
  /// For a target that does not exist, and a hidden name that no other file has.
  Replacement(std::filesystem::path target, const std::string& hidden_name, const Hints& hints);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  [[nodiscard]] const std::filesystem::path& target() const { return target_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const OutputFile& file() const { return file_; }
  /// Renames the file to its target. Every writer must have synced the file first. Returns whether
  /// the new name is known to be on the disk.
  bool commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  OutputFile file_;
};

}  // namespace fusestep::detail::hdf5
