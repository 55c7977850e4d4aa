// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"

#include <memory>
#include <string>

namespace fusestep::detail {

// A build without NCCL or RCCL has weak symbols for these, which a test program replaces.

bool has_nccl();
/// Names the device's GPU among those of its machine, or is empty if NCCL cannot serve the device.
std::string gpu_for_nccl(const Device& device);
/// Collective. The link works on the memory of the device's GPU.
std::unique_ptr<Link> open_nccl_link(const Device& device, const Channel& ranks);

}  // namespace fusestep::detail
