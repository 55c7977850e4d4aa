// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "comm/mpi_calls.hpp"

// A rank that leaves would wait in MPI_Finalize, and the others would wait for it in their next
// call. Each call starts with an agreement, so the leaving rank joins one more, without waiting.

namespace fusestep::detail {

/// Owns a communicator. When it is destroyed, or MPI ends first, it gives these votes there.
class Farewell {
 public:
  Farewell(MPI_Comm comm, const Votes& votes);
  Farewell(const Farewell&) = delete;
  Farewell& operator=(const Farewell&) = delete;
  ~Farewell();

  /// Another rank's farewell has come, so no further agreement could end.
  void cancel();

 private:
  MPI_Comm comm_;
};

}  // namespace fusestep::detail
