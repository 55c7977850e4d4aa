// SPDX-License-Identifier: Apache-2.0
#include "device/first_launch.hpp"

#include <mutex>
#include <variant>
#include <vector>

namespace fusestep::detail {
namespace {

/// The first launches that are still to be made. The list can grow at any time, since a library
/// with a rule of its own may be loaded late.
struct PendingLaunches {
  std::mutex mutex;
  std::vector<void (*)(const backend::Space&)> launches;
};

PendingLaunches& pending_launches() {
  static PendingLaunches pending;
  return pending;
}

}  // namespace

bool add_first_launch(void (*launch)(const backend::Space&)) {
  const std::scoped_lock lock(pending_launches().mutex);
  pending_launches().launches.push_back(launch);
  return true;
}

void make_first_launches(const Device& device) {
  auto& [mutex, launches] = pending_launches();
  const std::scoped_lock lock(mutex);
  if (launches.empty() || device.is_capturing()) return;
  for (const auto launch : launches) {
    launch(std::get<backend::Space>(device.execution().impl_instance()));
  }
  launches.clear();
}

}  // namespace fusestep::detail
