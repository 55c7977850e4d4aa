// SPDX-License-Identifier: Apache-2.0
#include "comm/nccl_link.hpp"

namespace fusestep::detail {

__attribute__((weak)) bool has_nccl() { return false; }

__attribute__((weak)) std::string gpu_for_nccl(const Device& /*device*/) { return {}; }

__attribute__((weak)) std::unique_ptr<Link> open_nccl_link(const Device& /*device*/,
                                                           const Channel& /*ranks*/) {
  return nullptr;
}

}  // namespace fusestep::detail
