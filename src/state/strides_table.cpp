// SPDX-License-Identifier: Apache-2.0
#include "state/strides_table.hpp"

#include <utility>

namespace fusestep::detail {

const Strides* StridesTable::on_device(const Device& device, const Strides& strides) {
  if (strides.is_dense()) return nullptr;
  std::vector<Strides::Axis> pattern(strides.axes, strides.axes + strides.count);
  auto found = by_pattern_.find(pattern);
  if (found == by_pattern_.end()) {
    const DeviceArray<Strides> copy(device, "FuseStep::Tables::strides", std::span(&strides, 1));
    device.wait("FuseStep::Tables::strides");
    by_address_[copy.data()] = strides;
    found = by_pattern_.emplace(std::move(pattern), copy).first;
  }
  return found->second.data();
}

const Strides* StridesTable::on_host(const Strides* on_device) const {
  return on_device == nullptr ? nullptr : &by_address_.at(on_device);
}

}  // namespace fusestep::detail
