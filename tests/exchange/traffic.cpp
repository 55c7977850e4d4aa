// SPDX-License-Identifier: Apache-2.0
#include "exchange/traffic.hpp"

#include <mpi.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

namespace fusestep::test {
namespace {

std::mutex traffic_mutex;
std::optional<Traffic> watched;
std::string failing_function;
int successes_left = 0;
std::multiset<MPI_Request> open_requests;  // of sends and receives
std::atomic<bool> denies_threads = false;

void note(std::vector<Traffic::Buffer> Traffic::* list, const void* data, std::int64_t count,
          MPI_Datatype type, int peer = -1) {
  const std::scoped_lock lock(traffic_mutex);
  if (!watched) return;
  int size = 0;
  MPI_Type_size(type, &size);
  ((*watched).*list).push_back({static_cast<const char*>(data), count * size, peer});
}

void count_one(int Traffic::* counter) {
  const std::scoped_lock lock(traffic_mutex);
  if (watched) ++((*watched).*counter);
}

bool fails(const char* function) {
  const std::scoped_lock lock(traffic_mutex);
  return failing_function == function && successes_left-- == 0;
}

int opening(int status, const MPI_Request* request) {
  const std::scoped_lock lock(traffic_mutex);
  open_requests.insert(*request);
  return status;
}

/// Runs a call that may end some of these requests.
template <class Call>
int ending(MPI_Request* requests, int count, const Call& call) {
  const std::vector<MPI_Request> before(requests, requests + count);
  const int status = call();
  const std::scoped_lock lock(traffic_mutex);
  for (int k = 0; k < count; ++k) {
    const auto open = open_requests.find(before[k]);
    if (requests[k] == MPI_REQUEST_NULL && open != open_requests.end()) open_requests.erase(open);
  }
  return status;
}

}  // namespace

Traffic traffic_of(const std::function<void()>& action) {
  std::unique_lock lock(traffic_mutex);
  watched.emplace();
  lock.unlock();
  action();
  lock.lock();
  return std::exchange(watched, std::nullopt).value_or(Traffic{});
}

Traffic traffic_so_far() {
  const std::scoped_lock lock(traffic_mutex);
  return watched.value_or(Traffic{});
}

std::int64_t total_bytes(const std::vector<Traffic::Buffer>& buffers) {
  std::int64_t bytes = 0;
  for (const Traffic::Buffer& buffer : buffers) bytes += buffer.bytes;
  return bytes;
}

int live_requests() {
  const std::scoped_lock lock(traffic_mutex);
  return static_cast<int>(open_requests.size());
}

void fail_mpi_call(const std::string& function, int successes) {
  const std::scoped_lock lock(traffic_mutex);
  failing_function = function;
  successes_left = successes;
}

void deny_threads_once() { denies_threads = true; }

// These replace MPI's own. If the library moves its data by another call, the counts fall short.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (fails("MPI_Isend")) return MPI_ERR_OTHER;
  note(&Traffic::sends, data, count, type, to);
  return opening(PMPI_Isend(data, count, type, to, tag, comm, request), request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (fails("MPI_Irecv")) return MPI_ERR_OTHER;
  note(&Traffic::receives, data, count, type, from);
  return opening(PMPI_Irecv(data, count, type, from, tag, comm, request), request);
}

int MPI_Allreduce(const void* terms, void* sums, int count, MPI_Datatype type, MPI_Op operation,
                  MPI_Comm comm) {
  if (fails("MPI_Allreduce")) return MPI_ERR_OTHER;
  note(&Traffic::all_reduces, sums, count, type);
  return PMPI_Allreduce(terms, sums, count, type, operation, comm);
}

int MPI_Iallreduce(const void* terms, void* sums, int count, MPI_Datatype type, MPI_Op operation,
                   MPI_Comm comm, MPI_Request* request) {
  if (fails("MPI_Iallreduce")) return MPI_ERR_OTHER;
  note(&Traffic::all_reduces, sums, count, type);
  return PMPI_Iallreduce(terms, sums, count, type, operation, comm, request);
}

int MPI_Bcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  count_one(&Traffic::other_calls);
  return PMPI_Bcast(data, count, type, root, comm);
}

int MPI_Allgather(const void* sent, int count, MPI_Datatype type, void* received,
                  int received_count, MPI_Datatype received_type, MPI_Comm comm) {
  count_one(&Traffic::other_calls);
  return PMPI_Allgather(sent, count, type, received, received_count, received_type, comm);
}

int MPI_Waitall(int count, MPI_Request* requests, MPI_Status* statuses) {
  if (fails("MPI_Waitall")) return MPI_ERR_OTHER;
  const int status =
      ending(requests, count, [&] { return PMPI_Waitall(count, requests, statuses); });
  count_one(&Traffic::waits);
  return status;
}

int MPI_Test(MPI_Request* request, int* is_done, MPI_Status* status) {
  return ending(request, 1, [&] { return PMPI_Test(request, is_done, status); });
}

int MPI_Request_free(MPI_Request* request) {
  return ending(request, 1, [&] { return PMPI_Request_free(request); });
}

int MPI_Query_thread(int* level) {
  const int status = PMPI_Query_thread(level);
  if (denies_threads.exchange(false)) *level = MPI_THREAD_FUNNELED;
  return status;
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace fusestep::test
