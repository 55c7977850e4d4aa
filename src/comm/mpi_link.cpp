// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_channel.hpp"
#include "comm/mpi_transfer.hpp"
#include "plan/buckets.hpp"

#include <array>
#include <utility>

namespace fusestep::detail {
namespace {

class MpiLink final : public Link {
 public:
  explicit MpiLink(MpiChannel::Owner ranks)
      : ranks_(std::move(ranks)), notices_(ranks_->handle()) {}

  [[nodiscard]] int slots() const override { return static_cast<int>(transfers_.size()); }

  void start(int slot, const Device& /*device*/, std::span<const LinkMessage> sends,
             std::span<const LinkMessage> receives) override {
    check_mpi_is_running();
    // Sends start first. In shared memory, starting a receive may copy its data at once, and the
    // peer should be able to take ours meanwhile.
    for (const auto& [peer, data, bytes] : sends) {
      transfers_.at(slot).send(ranks_->handle(), data, bytes, peer, slot);
    }
    for (const auto& [peer, data, bytes] : receives) {
      transfers_.at(slot).receive(ranks_->handle(), data, bytes, peer, slot);
    }
  }

  bool has_ended(int slot) override { return transfers_.at(slot).has_ended(); }
  void check() override { notices_.check(); }

  void give_up(const std::string& reason) override {
    if (!mpi_is_running()) return;
    if (!reason.empty()) notices_.send(reason);
    for (Transfer& transfer : transfers_) transfer.cancel();
  }

 private:
  MpiChannel::Owner ranks_;
  FailureNotices notices_;
  std::array<Transfer, buckets_under_way> transfers_;
};

}  // namespace

std::unique_ptr<Link> MpiChannel::open_link() const {
  return std::make_unique<MpiLink>(copy_of(comm_, message_elements_));
}

}  // namespace fusestep::detail
