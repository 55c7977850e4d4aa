// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"

#include "device/device.hpp"
#include "device/submit.hpp"

namespace fusestep {

detail::Tuning& test::current_tuning() {
  static detail::Tuning tuning;
  return tuning;
}

detail::Tuning test::observed(detail::Tuning tuning, LaunchObserver observer) {
  tuning.launcher = [observer = std::move(observer)](const detail::Device& device,
                                                     const detail::Launch& launch) {
    const auto replay = [device, launch,
                         kernel = std::vector(launch.kernel.begin(), launch.kernel.end())] {
      detail::Launch copy = launch;
      copy.kernel = kernel;
      run(device, copy);
    };
    if (observer(*launch.label, launch.kernel, replay)) run(device, launch);
  };
  return tuning;
}

detail::Tuning detail::default_tuning() { return test::current_tuning(); }

}  // namespace fusestep
