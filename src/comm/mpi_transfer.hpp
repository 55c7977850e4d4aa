// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/mpi_calls.hpp"

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fusestep::detail {

/// MPI's requests that are under way together. Buffers hold less than 2 GiB, and lie in any memory
/// that MPI reaches.
class Transfer {
 public:
  void receive(MPI_Comm comm, void* target, std::int64_t bytes, int from, int tag = 0);
  void send(MPI_Comm comm, const void* source, std::int64_t bytes, int to, int tag = 0);
  void minimum(MPI_Comm comm, std::span<std::int64_t> values);

  /// Never waits. Once it has returned true, the requests are freed and the Transfer is empty.
  bool has_ended();
  /// Cancels the receives, gives the other requests a second to end, and frees them. MPI allows a
  /// collective request to be neither cancelled nor freed, and may still read a send's buffer
  /// afterwards.
  void cancel() noexcept;

 private:
  enum class Kind : std::uint8_t { receive, send, collective };

  MPI_Request* next(Kind kind);

  std::vector<MPI_Request> requests_;
  std::vector<Kind> kinds_;
  std::size_t ended_ = 0;
};

/// Tells the other ranks that this one has given up, so that they do not wait for it for ever.
class FailureNotices {
 public:
  explicit FailureNotices(MPI_Comm comm) : comm_(comm) {}

  /// This object must stay alive afterwards, as MPI may read its copy of `reason` at any time.
  void send(const std::string& reason) noexcept;
  /// A waiting rank polls this. It throws FailedElsewhere if another rank's notice has arrived.
  void check();

 private:
  MPI_Comm comm_;
  std::string reason_;
  std::uint64_t checks_ = 0;
};

}  // namespace fusestep::detail
