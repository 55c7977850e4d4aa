// SPDX-License-Identifier: Apache-2.0
// NCCL's point-to-point calls over MPI, with the rules of its manual:
// - All ranks make a communicator with the same id, and one thread at a time uses it.
// - A send or receive blocks the stream until its peer comes, and so does a group as a whole.
//   Messages that depend on each other must therefore share a group.
// - Between two ranks, sends and receives meet in order, and must have the same count.
// - A group belongs to one thread and uses one stream. Nothing moves before it ends.
// - After an error, a communicator may only be aborted.

#include "comm/nccl_stand_in/stand_in.hpp"

#include <mpi.h>
#include <nccl.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

struct StandInComm {
  MPI_Comm ranks = MPI_COMM_NULL;
  int size = 0;
  std::atomic<bool> has_failed = false;
  std::atomic<bool> has_ended = false;
  std::atomic<std::thread::id> user{};
};

namespace fusestep::test {
namespace {

struct Operation {
  const void* source;
  void* target;
  int count;
  int peer;
  ncclComm_t comm;
  cudaStream_t stream;
};

std::mutex log_mutex;
NcclLog nccl_log;
std::deque<StandInComm> communicators;
std::chrono::milliseconds group_patience = std::chrono::minutes(2);
thread_local int group_depth = 0;
thread_local std::vector<Operation> grouped;

template <class Change>
void change_log(const Change& change) {
  const std::scoped_lock lock(log_mutex);
  change(nccl_log);
}

ncclResult_t fault(const char* rule) {
  change_log([&](NcclLog& log) { log.faults.emplace_back(rule); });
  return ncclInvalidUsage;
}

ncclResult_t run_group(const std::vector<Operation>& operations) {
  std::vector<MPI_Request> requests(operations.size());
  for (std::size_t k = 0; const Operation& each : operations) {
    if (each.target != nullptr) {
      MPI_Irecv(each.target, each.count, MPI_BYTE, each.peer, 0, each.comm->ranks, &requests[k++]);
    } else {
      MPI_Issend(each.source, each.count, MPI_BYTE, each.peer, 0, each.comm->ranks, &requests[k++]);
      change_log([&](NcclLog& log) { log.sent_bytes += each.count; });
    }
  }
  std::vector<MPI_Status> statuses(requests.size());
  const auto deadline = std::chrono::steady_clock::now() + group_patience;
  for (int is_done = 0; is_done == 0; std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() > deadline) return fault("a group waits for ever");
    if (MPI_Testall(static_cast<int>(requests.size()), requests.data(), &is_done,
                    statuses.data()) != MPI_SUCCESS) {
      return fault("a send and its receive differ in count");
    }
  }
  for (std::size_t k = 0; k < operations.size(); ++k) {
    int count = operations[k].count;
    if (operations[k].target != nullptr) MPI_Get_count(&statuses[k], MPI_BYTE, &count);
    if (count != operations[k].count) return fault("a send and its receive differ in count");
  }
  return ncclSuccess;
}

ncclResult_t enqueue(const Operation& operation) {
  StandInComm& comm = *operation.comm;
  if (comm.has_ended) return fault("a communicator is used after its end");
  if (operation.peer < 0 || operation.peer >= comm.size) return fault("there is no such peer");
  const std::thread::id user = comm.user.exchange(std::this_thread::get_id());
  if (user != std::thread::id() && user != std::this_thread::get_id()) {
    return fault("two threads use a communicator at once");
  }
  if (!grouped.empty() && grouped.front().stream != operation.stream) {
    return fault("a group uses two streams");
  }
  ncclGroupStart();
  grouped.push_back(operation);
  return ncclGroupEnd();
}

ncclResult_t end_communicator(ncclComm_t comm, int NcclLog::* counter) {
  if (group_depth > 0) return fault("a communicator ends inside a group");
  if (comm->has_ended.exchange(true)) return fault("a communicator ends twice");
  change_log([&](NcclLog& log) { ++(log.*counter); });
  MPI_Comm_free(&comm->ranks);
  return ncclSuccess;
}

}  // namespace

NcclLog take_nccl_log() {
  const std::scoped_lock lock(log_mutex);
  return std::exchange(nccl_log, {});
}

void fail_nccl() { communicators.back().has_failed = true; }

void set_nccl_patience(std::chrono::milliseconds patience) { group_patience = patience; }

}  // namespace fusestep::test

using namespace fusestep::test;

// NOLINTBEGIN(readability-identifier-naming): NCCL's names

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  std::snprintf(id->internal, sizeof(id->internal), "%d %zu", rank, communicators.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  *comm = &communicators.emplace_back();
  MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &(*comm)->ranks);
  MPI_Comm_set_errhandler((*comm)->ranks, MPI_ERRORS_RETURN);
  MPI_Comm_size((*comm)->ranks, &(*comm)->size);
  change_log([](NcclLog& log) { ++log.opened; });
  ncclUniqueId first = id;
  MPI_Bcast(&first, sizeof(first), MPI_BYTE, 0, (*comm)->ranks);
  if (id.internal[0] == 0 || std::memcmp(&first, &id, sizeof(id)) != 0) {
    return fault("the ranks have no common id");
  }
  return ranks == (*comm)->size ? ncclSuccess : fault("the number of ranks is wrong");
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->has_failed) return fault("a failed communicator is destroyed, not aborted");
  return end_communicator(comm, &NcclLog::destroyed);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_communicator(comm, &NcclLog::aborted); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->has_ended) return fault("a communicator is used after its end");
  *state = comm->has_failed ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return fault("a group ends that has not started");
  if (--group_depth > 0) return ncclSuccess;
  const std::vector<Operation> operations = std::exchange(grouped, {});
  const ncclResult_t result = run_group(operations);
  for (const Operation& each : operations) each.comm->user = std::thread::id();
  return result;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t /*type*/, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({data, nullptr, static_cast<int>(count), peer, comm, stream});
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t /*type*/, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue({nullptr, data, static_cast<int>(count), peer, comm, stream});
}

// NOLINTEND(readability-identifier-naming)
