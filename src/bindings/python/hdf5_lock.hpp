// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "bindings/python/gil.hpp"
#include "hdf5/catalog.hpp"
#include "step/engine.hpp"

#include <nanobind/stl/string.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <string_view>
#include <thread>

namespace fusestep::detail {

namespace nb = nanobind;

/// Keeps other threads out of HDF5, which is seldom built thread-safe, while our calls release the
/// GIL. That includes h5py's calls, if it may be using the very same library.
class Hdf5Lock {
 public:
  /// The lock is held across collective calls, so waiting for it could deadlock: either all ranks
  /// get it together, or all try again.
  Hdf5Lock(const Optimizer& optimizer, std::string_view call) {
    const Channel& ranks = optimizer.impl_engine().state.channel();
    ranks.agree(call, [&] { in_python([&] { find_h5pys_lock(); }); }, [] { return ""; });
    for (std::minstd_rand pauses(std::random_device{}());;) {
      Held held = try_to_lock();
      if (ranks.lowest(held ? 1 : 0) == 1) {
        held_ = std::move(held);
        return;
      }
      held.reset();
      std::this_thread::sleep_for(std::chrono::microseconds(pauses() % 10'000));
    }
  }

 private:
  using Held = std::shared_ptr<void>;

  void find_h5pys_lock() {
    const nb::object h5py = nb::steal(PyImport_GetModule(nb::str("h5py").ptr()));
    if (!h5py.is_valid() || !nb::hasattr(h5py, "version")) return;
    if (nb::cast<std::string>(h5py.attr("version").attr("hdf5_version")) != hdf5::library_version())
      return;
    h5pys_ = shared(h5py.attr("_objects").attr("phil"));
  }

  [[nodiscard]] Held try_to_lock() const {
    static std::mutex mutex;
    std::unique_lock ours(mutex, std::try_to_lock);
    if (!ours ||
        (h5pys_ && !in_python([&] { return nb::cast<bool>(h5pys_->attr("acquire")(false)); })))
      return {};
    return {ours.release(), [h5pys = h5pys_](std::mutex* same) {
              if (h5pys) in_python([&] { h5pys->attr("release")(); });
              same->unlock();
            }};
  }

  SharedObject h5pys_;
  Held held_;
};

}  // namespace fusestep::detail
