// SPDX-License-Identifier: Apache-2.0
#include "comm/farewell.hpp"

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace fusestep::detail {
namespace {

/// The farewells of this process. MPI lets nobody cancel one, so each stays until it has ended.
class Farewells {
 public:
  struct Entry {
    Votes votes{};
    MPI_Request request = MPI_REQUEST_NULL;
    bool is_owed = true;
    bool has_owner = true;
  };

  static Farewells& get() {
    static auto* const all = new Farewells;
    return *all;
  }

  /// Calls `change(entry)`, and frees the communicators that are no longer needed.
  template <class Change>
  void update(MPI_Comm comm, const Change& change) {
    const std::scoped_lock lock(mutex_);
    change(entries_[comm]);
    poll();
  }

  static void say(MPI_Comm comm, Entry& entry) {
    if (!std::exchange(entry.is_owed, false)) return;
    // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): `poll` ends the request
    MPI_Iallreduce(MPI_IN_PLACE, entry.votes.data(), static_cast<int>(entry.votes.size()),
                   MPI_INT64_T, MPI_MIN, comm, &entry.request);
  }

 private:
  /// Returns whether all farewells that were said have ended.
  bool poll() {
    bool have_ended = true;
    for (auto each = entries_.begin(); each != entries_.end();) {
      int is_done = 0;
      if (MPI_Test(&each->second.request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS) is_done = 1;
      have_ended = have_ended && is_done != 0;
      if (is_done == 0 || each->second.has_owner) {
        ++each;
        continue;
      }
      MPI_Comm comm = each->first;
      MPI_Comm_free(&comm);
      each = entries_.erase(each);
    }
    return have_ended;
  }

  // MPI_Finalize would wait for the other ranks too.
  void finish() {
    const std::scoped_lock lock(mutex_);
    for (auto& [comm, entry] : entries_) say(comm, entry);
    while (!poll()) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }

  std::mutex mutex_;
  std::map<MPI_Comm, Entry> entries_;
  std::shared_ptr<void> finishes_ = run_at_finalize([this] { finish(); });
};

}  // namespace

Farewell::Farewell(MPI_Comm comm, const Votes& votes) : comm_(comm) {
  Farewells::get().update(comm, [&](Farewells::Entry& entry) { entry.votes = votes; });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first `get` can throw, in the constructor
Farewell::~Farewell() {
  if (!mpi_is_running()) return;
  Farewells::get().update(comm_, [&](Farewells::Entry& entry) {
    Farewells::say(comm_, entry);
    entry.has_owner = false;
  });
}

void Farewell::cancel() {
  Farewells::get().update(comm_, [](Farewells::Entry& entry) { entry.is_owed = false; });
}

}  // namespace fusestep::detail
