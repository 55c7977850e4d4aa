// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/lost_saves.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <utility>

namespace fusestep::detail {
namespace {

/// It outlasts the destructors that run at exit. A forked child inherits it, and so each part names
/// its process.
struct Exit {
  std::recursive_mutex mutex;
  std::list<std::pair<pid_t, std::function<void()>>> duties;
  pid_t has_lost_save = 0;

  static Exit& get() {
    static auto* const shared = new Exit;
    return *shared;
  }
};

void finish_saves() {
  Exit& end = Exit::get();
  const std::scoped_lock lock(end.mutex);
  for (const auto& [process, finish] : end.duties) {
    if (process == getpid()) finish();
  }
}

void fail_process() {
  if (Exit::get().has_lost_save != getpid()) return;
#ifdef __GLIBC__
  std::exit(EXIT_FAILURE);  // glibc goes on with the other handlers, which flush Fortran's files
#else
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
#endif
}

}  // namespace

void report_lost_save(const std::string& error) {
  std::fprintf(stderr, "fusestep: a save in the background has failed: %s\n", error.c_str());
  Exit& end = Exit::get();
  const std::scoped_lock lock(end.mutex);
  // A handler that is added during the exit still runs.
  if (std::exchange(end.has_lost_save, getpid()) == 0) std::atexit(fail_process);
}

std::shared_ptr<void> finish_at_exit(std::function<void()> finish) {
  [[maybe_unused]] static const int once = std::atexit(finish_saves);
  Exit& end = Exit::get();
  const std::scoped_lock lock(end.mutex);
  const auto duty = end.duties.emplace(end.duties.end(), getpid(), std::move(finish));
  return {&end, [duty](Exit* same) {
            const std::scoped_lock again(same->mutex);
            same->duties.erase(duty);
          }};
}

}  // namespace fusestep::detail
