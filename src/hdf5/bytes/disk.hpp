// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/range.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace fusestep::detail::hdf5 {

[[noreturn]] void fail_with_errno(const std::string& action, int error,
                                  const std::filesystem::path& path = {});

/// A file that is open for reading. Errors that may be transient on a network are retried.
class InputFile {
 public:
  /// Throws Damaged for anything but a regular file.
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Fills all of `bytes`, which lie within the file, or throws a SystemFault.
  void read(std::int64_t address, std::span<std::byte> bytes);
  /// So that later reads reach the disk or the server.
  void drop_from_cache() const;

 private:
  /// Returns an error number, or 0.
  int try_to_open();

  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t size_ = -1;  // negative unless the file is a regular one
  std::array<std::int64_t, 3> identity_{};
};

/// A file that is open for writing.
class OutputFile {
 public:
  enum class Mode : std::uint8_t { create, existing };

  OutputFile(const std::filesystem::path& path, Mode mode);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  /// Sets the size and, where the file system can, claims the room, so that a full disk shows now.
  void reserve(std::int64_t size) const;
  void write(std::int64_t address, std::span<const std::byte> bytes) const;
  /// Returns once what this process wrote is on the disk.
  void sync() const;
  [[nodiscard]] bool is_at(const std::filesystem::path& path) const;

 private:
  int descriptor_;
  mutable std::array<Range, 16> recent_{};  // the latest large writes
  mutable std::size_t writes_ = 0;
};

/// Returns false if a crash could still undo the latest changes of its names.
bool sync_folder(const std::filesystem::path& folder);

/// Makes a folder and those above it, durably.
void make_folder(const std::filesystem::path& folder);

/// Whether the file exists and nobody may write it. The system would still let us replace it.
bool is_read_only(const std::filesystem::path& path);

/// Throws if `path` is missing because it, or a folder above it, is a link to nothing.
void refuse_dangling_link(const std::filesystem::path& path);

}  // namespace fusestep::detail::hdf5
