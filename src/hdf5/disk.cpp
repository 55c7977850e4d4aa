// SPDX-License-Identifier: Apache-2.0
#include "hdf5/disk.hpp"

#include "hdf5/checksum.hpp"

#include <fusestep/error.hpp>

#include <fcntl.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <cerrno>
#include <random>
#include <system_error>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(const char* action, int error, const fs::path& path = {}) {
  throw Error(std::string("cannot ") + action + (path.empty() ? "" : " " + path.string()) + ": " +
              std::generic_category().message(error));
}

/// Repeats a system call that a signal, such as a request to save, has interrupted.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int error =
      descriptor < 0 || uninterrupted([&] { return fsync(descriptor); }) < 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  // Some file systems cannot sync a folder, and some folders may be written but not read.
  if (error != 0 && error != EINVAL && error != EACCES)
    fail_with_errno("sync the folder", error, folder);
}

/// Follows links, so that the file behind one is replaced and not the link.
fs::path resolve(const fs::path& target) {
  fs::path resolved = fs::weakly_canonical(fs::absolute(target));
  if (!resolved.has_filename() || (fs::exists(resolved) && !fs::is_regular_file(resolved))) {
    throw Error("it is not a regular file");
  }
  return resolved;
}

/// Removes the partial files of `target` and names a new one. The name is unique, so two jobs that
/// save to one path never mix their data.
fs::path fresh_partial_path(const fs::path& target) {
  const std::string prefix =
      ".fusestep-" + std::to_string(checksum(target.filename().string())) + '-';
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(target.parent_path(), ignored)) {
    if (entry.path().filename().string().starts_with(prefix)) fs::remove(entry, ignored);
  }
  return target.parent_path() / (prefix + std::to_string(std::random_device()()) + ".partial");
}

}  // namespace

DiskFile::DiskFile(const fs::path& path, Mode mode)
    : descriptor_(uninterrupted([&] {
        const int flags = O_WRONLY | O_CLOEXEC | (mode == Mode::create ? O_CREAT | O_EXCL : 0);
        return open(path.c_str(), flags, 0666);
      })) {
  if (descriptor_ >= 0) return;
  const int error = errno;
  fail_with_errno(mode == Mode::create ? "create a file in" : "open rank 0's file in", error,
                  path.parent_path());
}

DiskFile::~DiskFile() { close(descriptor_); }

void DiskFile::reserve(std::int64_t size) const {
#ifdef __linux__
  // Not posix_fallocate: where the file system lacks the call, that writes every block instead.
  if (uninterrupted([&] { return fallocate(descriptor_, 0, 0, size); }) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)
    fail_with_errno("reserve room for the file", errno);
#endif
  if (uninterrupted([&] { return ftruncate(descriptor_, size); }) < 0) {
    fail_with_errno("set the file's size", errno);
  }
}

void DiskFile::write(std::int64_t address, std::span<const std::byte> bytes) const {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t written = uninterrupted(
        [&] { return pwrite(descriptor_, &bytes[done], bytes.size() - done, address + done); });
    if (written <= 0) fail_with_errno("write the file", written < 0 ? errno : ENOSPC);
    done += written;
  }
  start_sync(address, std::ssize(bytes));
}

void DiskFile::start_sync([[maybe_unused]] std::int64_t address,
                          [[maybe_unused]] std::int64_t size) const {
#ifdef __linux__
  if (size >= 1 << 20) sync_file_range(descriptor_, address, size, SYNC_FILE_RANGE_WRITE);
#endif
}

void DiskFile::sync() const {
  if (uninterrupted([&] { return fsync(descriptor_); }) < 0)
    fail_with_errno("sync the file", errno);
}

Replacement::Replacement(const fs::path& target)
    : target_(resolve(target)),
      path_(fresh_partial_path(target_)),
      file_(path_, DiskFile::Mode::create) {
  std::error_code ignored;
  if (const fs::file_status former = fs::status(target_, ignored); fs::exists(former)) {
    fs::permissions(path_, former.permissions() | fs::perms::owner_read | fs::perms::owner_write,
                    ignored);
  }
}

Replacement::~Replacement() { unlink(path_.c_str()); }

void Replacement::commit() {
  if (rename(path_.c_str(), target_.c_str()) < 0) {
    if (errno == ENOENT) throw Error("its partial file is gone; another save to it may have begun");
    fail_with_errno("rename the new file", errno);
  }
  sync_folder(target_.parent_path());
}

void make_folder(const fs::path& folder) {
  if (fs::is_directory(folder)) return;
  const fs::path parent = fs::absolute(folder).parent_path();
  make_folder(parent);
  std::error_code error;
  fs::create_directory(folder, error);
  if (error) fail_with_errno("make the folder", error.value(), folder);
  sync_folder(parent);
}

bool is_on_nfs([[maybe_unused]] const fs::path& path) {
#ifdef __linux__
  struct statfs facts{};
  for (fs::path at = fs::current_path() / path; at.has_relative_path(); at = at.parent_path()) {
    if (statfs(at.c_str(), &facts) == 0) return facts.f_type == NFS_SUPER_MAGIC;
  }
#endif
  return false;
}

}  // namespace fusestep::detail::hdf5
