// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_calls.hpp"

#include "comm/link.hpp"

#include <array>
#include <string>

namespace fusestep::detail {

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

void check_mpi_is_running() {
  if (!mpi_is_running()) throw Error("sharding: MPI is not running, expected MPI_Init first");
}

void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw CommunicationError(std::string(function) + " failed: " + text.data());
}

}  // namespace fusestep::detail
