// SPDX-License-Identifier: Apache-2.0
#include "device/first_launch.hpp"

#include <mutex>
#include <variant>
#include <vector>

namespace fusestep::detail {
namespace {

std::vector<void (*)(const backend::Space&)>& first_launches() {
  static std::vector<void (*)(const backend::Space&)> launches;
  return launches;
}

}  // namespace

bool add_first_launch(void (*launch)(const backend::Space&)) {
  first_launches().push_back(launch);
  return true;
}

void make_first_launches(const Device& device) {
  static std::once_flag once;
  std::call_once(once, [&] {
    for (const auto launch : first_launches()) {
      launch(std::get<backend::Space>(device.execution().impl_instance()));
    }
  });
}

}  // namespace fusestep::detail
