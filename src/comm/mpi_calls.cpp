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

// MPI_Finalize starts by deleting the attributes of MPI_COMM_SELF.
std::shared_ptr<void> run_at_finalize(const std::function<void()>& action) {
  const auto run = [](MPI_Comm /*comm*/, int /*key*/, void* held, void* /*context*/) {
    if (const auto& function = *static_cast<std::function<void()>*>(held)) function();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  FUSESTEP_MPI(MPI_Comm_create_keyval, MPI_COMM_NULL_COPY_FN, run, &key, nullptr);
  const std::shared_ptr<std::function<void()>> held(new std::function(action),
                                                    [key](std::function<void()>* function) mutable {
                                                      *function = nullptr;
                                                      if (mpi_is_running()) {
                                                        MPI_Comm_delete_attr(MPI_COMM_SELF, key);
                                                        MPI_Comm_free_keyval(&key);
                                                      }
                                                      delete function;
                                                    });
  FUSESTEP_MPI(MPI_Comm_set_attr, MPI_COMM_SELF, key, held.get());
  return held;
}

}  // namespace fusestep::detail
