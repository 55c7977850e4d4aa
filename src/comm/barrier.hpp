// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/link.hpp"

#include <array>
#include <cstdint>
#include <functional>
#include <memory>

namespace fusestep::detail {

/// A barrier on the host. Unlike a channel's collective calls, it can be abandoned part-way, which
/// the exchange's second thread needs.
class Barrier {
 public:
  Barrier(std::unique_ptr<Link> link, int rank, int ranks);

  /// Returns once all ranks have come. Calls `pause` meanwhile.
  void pass(const Device& device, const std::function<void()>& pause);
  void give_up(const std::string& reason) { link_->give_up(reason); }

 private:
  /// With this radix, three rounds are enough for 32,768 ranks.
  static constexpr int radix = 32;

  std::unique_ptr<Link> link_;
  int rank_;
  int ranks_;
  std::array<std::uint8_t, radix> signals_{};
};

}  // namespace fusestep::detail
