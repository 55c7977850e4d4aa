// SPDX-License-Identifier: Apache-2.0
#include "hdf5/faults.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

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
  return static_cast<int>(syscall(SYS_fsync, descriptor));
}

ssize_t faulty_pread(int descriptor, void* data, size_t size, off_t offset) {
  const Faults::Kinds* kinds = active;
  if (kinds != nullptr && kinds->on_read) {
    if (const int error = kinds->on_read(); error != 0) return fail_with(error);
  }
  return syscall(SYS_pread64, descriptor, data, size, offset);
}

}  // namespace fusestep::test
