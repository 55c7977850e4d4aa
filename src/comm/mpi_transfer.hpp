// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/mpi_calls.hpp"

#include <fusestep/data_type.hpp>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fusestep::detail {

/// MPI's requests that are under way together. Buffers hold less than 2 GiB, and lie in any memory
/// that MPI reaches. A collective's sizes are for one rank.
class Transfer {
 public:
  void receive(MPI_Comm comm, void* target, std::int64_t bytes, int from, int tag = 0);
  void send(MPI_Comm comm, const void* source, std::int64_t bytes, int to, int tag = 0);
  /// `type` is float32 or float64.
  void reduce_scatter(MPI_Comm comm, const void* source, void* target, std::int64_t count,
                      DataType type);
  void all_to_all(MPI_Comm comm, const void* source, void* target, std::int64_t bytes);
  void all_gather(MPI_Comm comm, const void* source, void* target, std::int64_t bytes);
  void minimum(MPI_Comm comm, std::span<std::int64_t> values);

  /// Never waits. Once it is true, the requests are gone.
  bool has_ended();
  /// Cancels the receives, gives the rest a second to end, and frees them. MPI allows neither for a
  /// collective call, and may still read a send's buffer.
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

  /// This object must then stay, as MPI may read its text at any time.
  void send(const std::string& reason) noexcept;
  /// For a rank that is waiting. Throws another's reason.
  void check();

 private:
  MPI_Comm comm_;
  std::string reason_;
  std::uint64_t checks_ = 0;
};

}  // namespace fusestep::detail
