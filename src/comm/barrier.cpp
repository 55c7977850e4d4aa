// SPDX-License-Identifier: Apache-2.0
#include "comm/barrier.hpp"

#include <utility>
#include <vector>

namespace fusestep::detail {

Barrier::Barrier(std::unique_ptr<Link> link, int rank, int ranks)
    : link_(std::move(link)), rank_(rank), ranks_(ranks) {}

// A dissemination barrier: each round multiplies by `radix` the number of preceding ranks that this
// one has heard from, directly or through others.
void Barrier::pass(const Device& device, const std::function<void()>& pause) {
  for (std::int64_t step = 1; step < ranks_; step *= radix) {
    std::vector<LinkMessage> sends;
    std::vector<LinkMessage> receives;
    for (int k = 1; k < radix && k * step < ranks_; ++k) {
      const auto distance = static_cast<int>(k * step);
      sends.push_back({(rank_ + distance) % ranks_, signals_.data(), 1});
      receives.push_back({(rank_ + ranks_ - distance) % ranks_, &signals_.at(k), 1});
    }
    link_->start(0, device, sends, receives);
    for (; !link_->has_ended(0); pause()) link_->check();
  }
}

}  // namespace fusestep::detail
