// SPDX-License-Identifier: Apache-2.0
#pragma once

// What the handles of fusestep.h stand for. A handle is a number that is never used again, so a
// copy of one that has been destroyed gets an error.

#include "bindings/c/temporaries.hpp"
#include "bindings/placed_optimizer.hpp"

#include <fusestep/fusestep.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace fusestep::detail {

struct CallersGroup {
  Group group;
  NamedArrays arrays{};
};

struct CallersOptimizer {
  PlacedOptimizer optimizer;
  /// The arrays that no step has used yet.
  NamedArrays unused{};
  std::map<std::string, AnyView> attached{};
  std::set<std::string> per_rank{};
  std::map<std::string, Piece> pieces{};
  std::map<std::string, std::string> hints{};
  std::map<int, std::vector<std::string>> texts{};  ///< by their FUSESTEP_TEXT_ constant
#if FUSESTEP_HAS_HDF5
  std::map<std::string, Value> values{};
  BackgroundSaver saver{};
#endif
};

template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  Handle* add(std::unique_ptr<Object> object) {
    const std::scoped_lock lock(mutex_);
    auto* const handle = reinterpret_cast<Handle*>(++latest_);
    objects_[handle] = std::move(object);
    return handle;
  }

  Object& at(const Handle* handle) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = objects_.find(handle); found != objects_.end()) return *found->second;
    throw Error(std::string("the ") + kind_ +
                (handle == nullptr
                     ? " is null, expected one that has been created and not destroyed"
                     : " has been destroyed or created anew, perhaps through a copy "
                       "of this handle; all copies stand for the same " +
                           std::string(kind_)));
  }

  void destroy(const Handle* handle) {
    std::unique_lock lock(mutex_);
    const auto object = objects_.extract(handle);
    lock.unlock();  // its destructor may wait for a save
  }

  std::size_t size() {
    const std::scoped_lock lock(mutex_);
    return objects_.size();
  }

 private:
  const char* kind_;
  std::mutex mutex_;
  std::uintptr_t latest_ = 0;
  std::map<const Handle*, std::unique_ptr<Object>> objects_;
};

// None is destroyed at exit, when Kokkos and MPI may have ended.

inline auto& all_groups() {
  static auto* const handles = new Handles<fusestep_group, CallersGroup>("group");
  return *handles;
}

inline auto& all_snapshots() {
  static auto* const handles = new Handles<fusestep_snapshot, CallersSnapshot>("snapshot");
  return *handles;
}

inline auto& all_optimizers() {
  static auto* const handles = new Handles<fusestep_optimizer, CallersOptimizer>("optimizer");
  return *handles;
}

}  // namespace fusestep::detail
