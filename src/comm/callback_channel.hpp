// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace fusestep::detail {

/// Ranks that are joined by something other than MPI, such as a process group of PyTorch's.
struct Messenger {
  int rank;
  int ranks;
  std::uintptr_t identity;  ///< equal for the same ranks
  int first_tag;            ///< the first of `tags` consecutive tags reserved for the channel
  /// Starts these messages in host memory, and waits for all. Two threads may call it at once.
  std::function<void(int tag, std::span<const LinkMessage> sends,
                     std::span<const LinkMessage> receives)>
      transmit;
  /// See Channel::open_own_collectives.
  std::function<std::unique_ptr<Link>(const Device&)> open_collectives;

  static constexpr int tags = 3;
};

std::unique_ptr<const Channel> make_callback_channel(Messenger messenger);

}  // namespace fusestep::detail
