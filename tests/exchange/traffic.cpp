// SPDX-License-Identifier: Apache-2.0
#include "exchange/traffic.hpp"

#include <mpi.h>

#include <optional>
#include <utility>

namespace fusestep::test {
namespace {

std::optional<Traffic> watched;
int open_requests = 0;

void note(std::vector<Traffic::Buffer> Traffic::* list, const void* data, std::int64_t count,
          MPI_Datatype type) {
  if (!watched) return;
  int size = 0;
  MPI_Type_size(type, &size);
  ((*watched).*list).push_back({static_cast<const char*>(data), count * size});
  if (list != &Traffic::all_reduces) ++open_requests;
}

std::int64_t size_of(MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  return size;
}

}  // namespace

Traffic traffic_of(const std::function<void()>& action) {
  watched.emplace();
  open_requests = 0;
  action();
  return std::exchange(watched, std::nullopt).value_or(Traffic{});
}

std::int64_t total_bytes(const std::vector<Traffic::Buffer>& buffers) {
  std::int64_t bytes = 0;
  for (const Traffic::Buffer& buffer : buffers) bytes += buffer.bytes;
  return bytes;
}

// These replace MPI's own. If the library moves its data by another call, the counts fall short.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request* request) {
  note(&Traffic::sends, data, count, type);
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request* request) {
  note(&Traffic::receives, data, count, type);
  return PMPI_Irecv(data, count, type, from, tag, comm, request);
}

int MPI_Ireduce_scatter_block(const void* terms, void* sums, int count, MPI_Datatype type,
                              MPI_Op operation, MPI_Comm comm, MPI_Request* request) {
  note(&Traffic::collectives, terms, count * size_of(comm), type);
  return PMPI_Ireduce_scatter_block(terms, sums, count, type, operation, comm, request);
}

int MPI_Ialltoall(const void* sent, int count, MPI_Datatype type, void* received,
                  int received_count, MPI_Datatype received_type, MPI_Comm comm,
                  MPI_Request* request) {
  note(&Traffic::collectives, sent, count * size_of(comm), type);
  return PMPI_Ialltoall(sent, count, type, received, received_count, received_type, comm, request);
}

int MPI_Iallgather(const void* sent, int count, MPI_Datatype type, void* received,
                   int received_count, MPI_Datatype received_type, MPI_Comm comm,
                   MPI_Request* request) {
  note(&Traffic::collectives, sent, count, type);
  return PMPI_Iallgather(sent, count, type, received, received_count, received_type, comm, request);
}

int MPI_Allreduce(const void* terms, void* sums, int count, MPI_Datatype type, MPI_Op operation,
                  MPI_Comm comm) {
  note(&Traffic::all_reduces, sums, count, type);
  return PMPI_Allreduce(terms, sums, count, type, operation, comm);
}

int MPI_Waitall(int count, MPI_Request* requests, MPI_Status* statuses) {
  for (int i = 0; i < count; ++i) open_requests -= requests[i] == MPI_REQUEST_NULL ? 0 : 1;
  if (watched && open_requests > 0) ++watched->overlapped_waits;
  return PMPI_Waitall(count, requests, statuses);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace fusestep::test
