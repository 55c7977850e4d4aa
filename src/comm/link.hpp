// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"

#include <fusestep/error.hpp>

#include <cstdint>
#include <span>
#include <string>

namespace fusestep::detail {

/// A call to MPI or its like has failed, so the ranks may no longer be in step.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// Communication has failed on another rank, which has told this one.
class FailedElsewhere : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// A message is not empty and holds less than 2 GiB. Between two ranks, sends and receives are
/// matched in the order in which they start.
struct LinkMessage {
  int peer;
  void* data;
  std::int64_t bytes;
};

/// Carries rounds of point-to-point messages among the ranks of a channel.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// The number of rounds that may be under way at once, each in a slot of its own. A send only
  /// matches a receive of the same slot.
  [[nodiscard]] virtual int slots() const { return 1; }
  /// Whether rounds are enqueued on the device's stream, so that the host need not wait for the
  /// device before it starts one.
  [[nodiscard]] virtual bool follows_stream() const { return false; }

  /// Starts a round. A link with a single slot may block until the round has ended.
  virtual void start(int slot, const Device& device, std::span<const LinkMessage> sends,
                     std::span<const LinkMessage> receives) = 0;
  /// Also throws if another rank has given up.
  virtual bool has_ended(int /*slot*/) { return true; }
  /// Throws if a round that was left to the stream will never end.
  virtual void check_stream() {}
  /// Ends all rounds, and tells the other ranks `reason` unless it is empty. Does not throw.
  virtual void give_up(const std::string& /*reason*/) {}
};

}  // namespace fusestep::detail
