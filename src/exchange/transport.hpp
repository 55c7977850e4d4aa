// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/barrier.hpp"
#include "comm/channel.hpp"
#include "device/device.hpp"
#include "exchange/distribution.hpp"

#include <memory>
#include <optional>
#include <vector>

namespace fusestep::detail {

/// The way that an optimizer's buckets take.
struct Route {
  std::shared_ptr<Link> link{};
  /// The stream of the link's collectives. Without one, every bucket goes through the tree.
  std::optional<Device> transfers{};
  /// If there is one, the ranks pass it before each reduction.
  std::shared_ptr<Barrier> barrier{};
  bool stages_on_host = false;
};

/// Chooses the transport, and opens its link. `nodes` gives each rank's machine. Collective.
Route open_route(const Device& device, const Connection& connection, const Channel& ranks,
                 const std::vector<int>& nodes);

}  // namespace fusestep::detail
