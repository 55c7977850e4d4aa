// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/error.hpp>

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <utility>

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

/// Returns `body()`, which uses Python, from any thread.
template <class Body>
auto in_python(const Body& body) {
  PyGILState_STATE state{};
  take_gil([&] { state = PyGILState_Ensure(); });
  const auto release = [](const PyGILState_STATE* held) { PyGILState_Release(*held); };
  const std::unique_ptr<PyGILState_STATE, decltype(release)> guard(&state, release);
  try {
    return body();
  } catch (const nanobind::python_error& error) {
    throw Error(nanobind::str(error.value()).c_str());
  }
}

/// A Python object that C++ may copy and drop without the GIL.
using SharedObject = std::shared_ptr<nanobind::object>;

inline SharedObject shared(nanobind::object object) {
  return {new nanobind::object(std::move(object)), [](nanobind::object* held) {
            if (nanobind::is_alive()) in_python([&] { held->reset(); });
            held->release();
            delete held;
          }};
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
