// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/disk.hpp"

#include "comm/channel.hpp"
#include "hdf5/catalog.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

/// Repeats a system call that a signal, such as a request to save, has interrupted.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// Tries `call` up to three times while its error may be transient. Both return an errno or 0.
template <class Call>
int with_retries(const Call& call) {
  int error = call();
  for (const int pause : {1, 200}) {
    if (error != ESTALE && error != EIO && error != EAGAIN && error != ENODATA) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
    error = call();
  }
  return error;
}

}  // namespace

void fail_with_errno(const std::string& action, int error, const fs::path& path) {
  throw SystemFault("cannot " + action + (path.empty() ? "" : " " + path.string()) + ": " +
                    std::generic_category().message(error));
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  const int error = with_retries([&] { return try_to_open(); });
  if (error != 0) fail_with_errno("read it", error);
  if (size_ >= 0) return;
  close(descriptor_);
  throw Damaged("it is not a regular file");
}

InputFile::~InputFile() { close(descriptor_); }

int InputFile::try_to_open() {
  // O_NONBLOCK, or a pipe would wait for its writer. Reads must wait, as for a file on tape.
  const int opened =
      uninterrupted([&] { return open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (opened < 0) return errno;
  struct stat facts{};
  if (fstat(opened, &facts) < 0 || fcntl(opened, F_SETFL, 0) < 0) {
    const int error = errno;
    close(opened);
    return error;
  }
  const std::array<std::int64_t, 3> identity{static_cast<std::int64_t>(facts.st_ino), facts.st_size,
                                             facts.st_mtime};
  if (descriptor_ < 0) {
    descriptor_ = opened;
    identity_ = identity;
    if (S_ISREG(facts.st_mode)) size_ = facts.st_size;
  } else {
    // A handle also goes stale when a save replaces the file. Take the new descriptor only if it is
    // for the same file, so that the bytes of two files never mix.
    close(identity == identity_ ? std::exchange(descriptor_, opened) : opened);
  }
  return 0;
}

void InputFile::read(std::int64_t address, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t count = 0;
    const int error = with_retries([&] {
      count =
          uninterrupted([&] { return pread(descriptor_, bytes.data(), bytes.size(), address); });
      const int found = count < 0 ? errno : count == 0 ? ENODATA : 0;
      if (found == ESTALE) try_to_open();
      return found;
    });
    if (count == 0) {
      throw SystemFault("cannot read it: the file system ends it at byte " +
                        std::to_string(address) + ", but gave its size as " +
                        std::to_string(size_));
    }
    if (error != 0) fail_with_errno("read it", error);
    address += count;
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void InputFile::drop_from_cache() const {
#ifdef __linux__
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
#endif
}

OutputFile::OutputFile(const fs::path& path, Mode mode) : descriptor_(-1) {
  const auto try_to_open = [&] {
    const int flags = O_WRONLY | O_CLOEXEC | (mode == Mode::create ? O_CREAT | O_EXCL : 0);
    descriptor_ = uninterrupted([&] { return open(path.c_str(), flags, 0666); });
    return descriptor_ < 0 ? errno : 0;
  };
  const int error = mode == Mode::create ? try_to_open() : with_retries(try_to_open);
  if (error == 0) return;
  fail_with_errno(mode == Mode::create ? "create a file in" : "open rank 0's file in", error,
                  path.parent_path());
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::reserve(std::int64_t size) const {
#ifdef __linux__
  // Not posix_fallocate: where the file system lacks the call, that writes every block instead.
  if (uninterrupted([&] { return fallocate(descriptor_, 0, 0, size); }) == 0) return;
  if (const int error = errno; error == ENOSPC || error == EDQUOT || error == EFBIG) {
    fail_with_errno("reserve room for the file", error);
  }
#endif
  if (uninterrupted([&] { return ftruncate(descriptor_, size); }) < 0) {
    const int error = errno;
    fail_with_errno("set the file's size", error);
  }
}

void OutputFile::write(std::int64_t address, std::span<const std::byte> bytes) const {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t written = uninterrupted(
        [&] { return pwrite(descriptor_, &bytes[done], bytes.size() - done, address + done); });
    if (const int error = written < 0 ? errno : ENOSPC; written <= 0) {
      fail_with_errno("write the file", error);
    }
    done += written;
  }
#ifdef __linux__
  if (bytes.size() < 1 << 20) return;
  // The disk starts on this range while the next is prepared. A failure shows in `sync`.
  sync_file_range(descriptor_, address, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  // Drop an earlier write's pages, so that a save does not fill the page cache.
  const Range old =
      std::exchange(recent_.at(writes_++ % recent_.size()), {address, address + std::ssize(bytes)});
  if (!old.empty()) posix_fadvise(descriptor_, old.begin, old.size(), POSIX_FADV_DONTNEED);
#endif
}

// A failed fsync is not repeated: the system may have dropped the pages, and would report success.
void OutputFile::sync() const {
  if (uninterrupted([&] { return fsync(descriptor_); }) == 0) return;
  const int error = errno;
  fail_with_errno("sync the file", error);
}

bool OutputFile::is_at(const fs::path& path) const {
  struct stat own{};
  struct stat named{};
  return fstat(descriptor_, &own) == 0 && stat(path.c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

bool sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int error =
      descriptor < 0 || uninterrupted([&] { return fsync(descriptor); }) < 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  // Some file systems cannot sync a folder, and some folders may be written but not read.
  return error == 0 || error == EINVAL || error == EACCES;
}

void make_folder(const fs::path& folder) {
  const fs::file_status status = fs::status(folder);
  if (fs::is_directory(status)) return;
  if (fs::exists(status)) fail_with_errno("make the folder", ENOTDIR, folder);
  refuse_dangling_link(folder);
  const fs::path parent = fs::absolute(folder).parent_path();
  make_folder(parent);
  std::error_code error;
  fs::create_directory(folder, error);
  if (error) fail_with_errno("make the folder", error.value(), folder);
  sync_folder(parent);
}

bool is_read_only(const fs::path& path) {
  constexpr fs::perms writing =
      fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  std::error_code ignored;
  return (fs::status(path, ignored).permissions() & writing) == fs::perms::none;
}

void refuse_dangling_link(const fs::path& path) {
  for (fs::path at = fs::absolute(path); !fs::exists(at); at = at.parent_path()) {
    if (!fs::is_symlink(at)) continue;
    throw SystemFault(at.string() + " is a link to " + fs::read_symlink(at).string() +
                      ", which does not exist");
  }
}

}  // namespace fusestep::detail::hdf5
