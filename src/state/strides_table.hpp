// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"
#include "formats/strides.hpp"

#include <map>
#include <vector>

namespace fusestep::detail {

/// Keeps one copy of each pattern of strides on the device. It only grows, since a graph or a
/// kernel under way may still read any of them.
class StridesTable {
 public:
  /// Returns the device's copy, or null for dense strides. A new pattern allocates and waits.
  const Strides* on_device(const Device& device, const Strides& strides);
  /// Returns the host's copy of strides that `on_device` returned.
  [[nodiscard]] const Strides* on_host(const Strides* on_device) const;
  [[nodiscard]] bool empty() const { return by_address_.empty(); }

 private:
  std::map<std::vector<Strides::Axis>, DeviceArray<Strides>> by_pattern_;
  std::map<const Strides*, Strides> by_address_;
};

}  // namespace fusestep::detail
