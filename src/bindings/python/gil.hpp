// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace fusestep::detail {

/// Calls `take`, which waits for the GIL. If Python is exiting, it ends a waiting daemon thread by
/// unwinding its stack, which would abort the process at the first destructor. So `Sleeper` stops
/// the unwinding, and the thread sleeps until the process ends.
template <class Take>
__attribute__((noinline)) void take_gil(const Take& take) {
  struct Sleeper {
    volatile bool has_gil = false;
    ~Sleeper() {
      while (!has_gil) pause();
    }
  } sleeper;
  take();
  sleeper.has_gil = true;
}

/// Lets other Python threads run.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { restore(); }

  /// Returns `body()`, which may use Python.
  template <class Body>
  auto with_gil(const Body& body) const {
    restore();
    struct Release {
      ~Release() { PyEval_SaveThread(); }
    } const release;
    return body();
  }

 private:
  void restore() const {
    take_gil([this] { PyEval_RestoreThread(thread_); });
  }

  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace fusestep::detail
