// SPDX-License-Identifier: Apache-2.0
#include "hdf5/faults.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <utility>

namespace fusestep::test {
namespace {

std::atomic<const Faults::Kinds*> active{nullptr};

int fail_with(int error) {
  errno = error;
  return -1;
}

bool has_no_locks() {
  const Faults::Kinds* kinds = active;
  return kinds != nullptr && kinds->no_locks;
}

std::string path_of(const char* path) { return path; }

std::string path_of(int descriptor) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  syscall(SYS_readlinkat, AT_FDCWD, link.c_str(), path.data(), path.size() - 1);
  return path.data();
}

std::string path_of(DIR* folder) { return path_of(dirfd(folder)); }

template <class File>
int fault_of(std::string_view name, File file, std::int64_t offset = 0, std::size_t size = 0) {
  const Faults::Kinds* kinds = active;
  if (kinds == nullptr || !kinds->on_call) return 0;
  const int before = errno;
  const FileCall call{name, path_of(file), offset, static_cast<std::int64_t>(size)};
  const int fault = call.path.starts_with(kinds->folder) ? kinds->on_call(call) : 0;
  errno = before;
  return fault;
}

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

Faults::Faults(Kinds kinds) : kinds_(std::move(kinds)) { active = &kinds_; }
Faults::~Faults() { active = nullptr; }

// The program's own definitions take the place of the C library's.
int faulty_flock(int descriptor, int operation) __asm__("flock");
int faulty_fcntl(int descriptor, int command, ...) __asm__("fcntl");
int faulty_fsync(int descriptor) __asm__("fsync");
ssize_t faulty_pread(int descriptor, void* data, size_t size, off_t offset) __asm__("pread");

int faulty_flock(int descriptor, int operation) {
  if (has_no_locks()) return fail_with(ENOLCK);
  return static_cast<int>(syscall(SYS_flock, descriptor, operation));
}

int faulty_fcntl(int descriptor, int command, ...) {
  if (has_no_locks() && (command == F_SETLK || command == F_SETLKW)) return fail_with(ENOLCK);
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  return static_cast<int>(syscall(SYS_fcntl, descriptor, command, argument));
}

int faulty_fsync(int descriptor) {
  const Faults::Kinds* kinds = active;
  if (kinds != nullptr && kinds->on_sync) {
    if (const int error = kinds->on_sync(descriptor); error != 0) return fail_with(error);
  }
  if (const int error = fault_of("fsync", descriptor); error > 0) return fail_with(error);
  return static_cast<int>(syscall(SYS_fsync, descriptor));
}

ssize_t faulty_pread(int descriptor, void* data, size_t size, off_t offset) {
  const Faults::Kinds* kinds = active;
  if (kinds != nullptr && kinds->on_read) {
    if (const int error = kinds->on_read(); error != 0) return fail_with(error);
  }
  const int fault = fault_of("pread", descriptor, offset, size);
  if (fault > 0) return fail_with(fault);
  if (fault == moves_nothing) return 0;
  const ssize_t count =
      syscall(SYS_pread64, descriptor, data, fault == moves_half ? (size + 1) / 2 : size, offset);
  if (fault == reads_wrong_bytes && count > 0) std::fill_n(static_cast<char*>(data), count, 'x');
  return count;
}

ssize_t faulty_pwrite(int descriptor, const void* data, size_t size,
                      off_t offset) __asm__("pwrite");
ssize_t faulty_pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  const int fault = fault_of("pwrite", descriptor, offset, size);
  if (fault > 0) return fail_with(fault);
  if (fault == moves_nothing) return 0;
  return syscall(SYS_pwrite64, descriptor, data, fault == moves_half ? (size + 1) / 2 : size,
                 offset);
}

int faulty_open(const char* path, int flags, ...) __asm__("open");
int faulty_open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const unsigned mode =
      (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, unsigned) : 0;
  va_end(arguments);
  if (const int error = fault_of("open", path); error > 0) return fail_with(error);
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

// A close that fails has still closed.
int faulty_close(int descriptor) __asm__("close");
int faulty_close(int descriptor) {
  const int error = fault_of("close", descriptor);
  const auto result = static_cast<int>(syscall(SYS_close, descriptor));
  return error > 0 ? fail_with(error) : result;
}

// NOLINTBEGIN(bugprone-macro-parentheses, readability-non-const-parameter): lists of parameters
#define FUSESTEP_FAULTY(Result, name, failure, parameters, arguments)    \
  Result faulty_##name parameters __asm__(#name);                        \
  Result faulty_##name parameters {                                      \
    static auto* const real = next_definition<Result parameters>(#name); \
    const int error = fault_of(#name, file);                             \
    if (error <= 0) return real arguments;                               \
    errno = error;                                                       \
    return failure;                                                      \
  }

// clang-format off
FUSESTEP_FAULTY(int, stat, -1, (const char* file, struct stat* facts), (file, facts))
FUSESTEP_FAULTY(int, lstat, -1, (const char* file, struct stat* facts), (file, facts))
FUSESTEP_FAULTY(int, fstat, -1, (int file, struct stat* facts), (file, facts))
FUSESTEP_FAULTY(int, mkdir, -1, (const char* file, mode_t mode), (file, mode))
FUSESTEP_FAULTY(int, rename, -1, (const char* file, const char* to), (file, to))
FUSESTEP_FAULTY(int, unlink, -1, (const char* file), (file))
FUSESTEP_FAULTY(int, remove, -1, (const char* file), (file))
FUSESTEP_FAULTY(int, ftruncate, -1, (int file, off_t size), (file, size))
FUSESTEP_FAULTY(int, fallocate, -1, (int file, int mode, off_t at, off_t size), (file, mode, at, size))
FUSESTEP_FAULTY(int, fchmodat, -1, (int at, const char* file, mode_t mode, int flags), (at, file, mode, flags))
FUSESTEP_FAULTY(ssize_t, readlink, -1, (const char* file, char* text, size_t size), (file, text, size))
FUSESTEP_FAULTY(DIR*, opendir, nullptr, (const char* file), (file))
FUSESTEP_FAULTY(DIR*, fdopendir, nullptr, (int file), (file))
FUSESTEP_FAULTY(dirent*, readdir, nullptr, (DIR* file), (file))
// clang-format on
// NOLINTEND(bugprone-macro-parentheses, readability-non-const-parameter)

}  // namespace fusestep::test
