// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>
#include <fusestep/error.hpp>

#include <cstdint>
#include <span>
#include <string>

namespace fusestep::detail {

class Device;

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

/// A call in which all ranks take part. It works in place.
struct Collective {
  enum class Kind : std::uint8_t {
    reduce_scatter,  ///< `data` has a slot for each rank; a rank's own receives the sums
    all_gather,      ///< likewise; a rank's own slot goes to all the others
    reduce,          ///< `data` is one slot, whose sums `root` receives
    broadcast        ///< `data` is one slot, which goes from `root` to all the others
  };

  Kind kind;
  void* data;
  std::int64_t count;  ///< the elements in a slot
  DataType type;       ///< float32 or float64 for a sum
  int root = 0;
};

/// Carries large arrays among the ranks of a channel: in rounds of point-to-point messages, and if
/// it follows a stream, also in collectives.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// The number of jobs that may be under way at once, each in a slot of its own. Unless the link
  /// follows a stream, a send only matches a receive of the same slot.
  [[nodiscard]] virtual int slots() const { return 1; }
  /// Whether rounds are enqueued on the device's stream, so that the host need not wait for the
  /// device before it starts one.
  [[nodiscard]] virtual bool follows_stream() const { return false; }

  /// Whether the caller makes collective calls of its own on this link. All ranks must then make
  /// ours at the same place among those: on the caller's thread, inside a collective call of ours.
  [[nodiscard]] virtual bool is_callers() const { return false; }

  /// Only a link that follows a stream takes these.
  virtual void enqueue(const Device& /*device*/, const Collective& /*call*/) {}
  /// Starts a round. A link with a single slot may block until the round has ended.
  virtual void start(int slot, const Device& device, std::span<const LinkMessage> sends,
                     std::span<const LinkMessage> receives) = 0;
  virtual bool has_ended(int /*slot*/) { return true; }
  /// Whoever waits must poll this. It throws if a transfer will never end, because the link has
  /// failed or another rank has given up.
  virtual void check() {}
  /// Ends all rounds, and tells the other ranks `reason` unless it is empty. Does not throw.
  virtual void give_up(const std::string& /*reason*/) {}
};

}  // namespace fusestep::detail
