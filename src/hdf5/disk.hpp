// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace fusestep::detail::hdf5 {

/// A file that is open for writing.
class DiskFile {
 public:
  enum class Mode : std::uint8_t { create, existing };

  DiskFile(const std::filesystem::path& path, Mode mode);
  DiskFile(const DiskFile&) = delete;
  DiskFile& operator=(const DiskFile&) = delete;
  ~DiskFile();

  /// Sets the size and, where the file system can, claims the room, so that a full disk shows now.
  void reserve(std::int64_t size) const;
  void write(std::int64_t address, std::span<const std::byte> bytes) const;
  /// Lets the disk start on a large range while the next is prepared. A failure shows in `sync`.
  void start_sync(std::int64_t address, std::int64_t size) const;
  /// Returns once what this process wrote is on the disk.
  void sync() const;

 private:
  int descriptor_;
};

/// A hidden file beside `target`, which replaces it in one step or else is removed.
class Replacement {
 public:
  /// Also removes what killed saves to the same target have left.
  explicit Replacement(const std::filesystem::path& target);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const DiskFile& file() const { return file_; }
  /// Durably, once all who wrote to the file have synced it.
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  DiskFile file_;
};

/// Makes a folder and those above it, durably.
void make_folder(const std::filesystem::path& folder);

/// Whether `path`, or the nearest folder above it that exists, is on NFS. There, machines that
/// write to one page of a file lose each other's data unless they lock it, as MPI-IO does.
bool is_on_nfs(const std::filesystem::path& path);

}  // namespace fusestep::detail::hdf5
