// SPDX-License-Identifier: Apache-2.0
// NCCL's calls over MPI, with the rules of its manual:
// - All ranks make a communicator with the same id, and one thread at a time uses it.
// - A send or receive blocks the stream until its peer comes, and so does a group as a whole.
//   Messages that depend on each other must therefore share a group.
// - Between two ranks, sends and receives meet in order, and must have the same count.
// - A group belongs to one thread and uses one stream. Nothing moves before it ends.
// - All ranks make the same collectives, in the same order and with the same arguments.
// - A call starts after the earlier work on its stream, and after no other work.
// - After an error, a communicator may only be aborted.

#include "comm/nccl_stand_in/stand_in.hpp"

#include "backend/runtime.hpp"
#include "comm/nccl_link.hpp"

#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

struct StandInComm {
  MPI_Comm ranks = MPI_COMM_NULL;
  int rank = 0;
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
std::atomic<bool> next_use_fails = false;
std::optional<int> claimed_gpu;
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

void note_call(const std::string& name, std::size_t count, ncclDataType_t type) {
  const char* unit = type == ncclUint8 ? " bytes" : type == ncclFloat32 ? " floats" : " doubles";
  change_log(
      [&](NcclLog& log) { log.calls.push_back(name + " of " + std::to_string(count) + unit); });
}

/// The stand-in does its work at once, and so has to wait for the stream's.
void wait_for(cudaStream_t stream) {
  if (stream == nullptr) return;
  detail::backend::instance_on(reinterpret_cast<detail::backend::Stream>(stream)).fence("stand-in");
}

/// Returns the rule that this thread's use of the communicator breaks, or null.
const char* start_using(StandInComm& comm) {
  if (comm.has_ended) return "a communicator is used after its end";
  if (next_use_fails.exchange(false)) comm.has_failed = true;
  const std::thread::id user = comm.user.exchange(std::this_thread::get_id());
  const bool is_alone = user == std::thread::id() || user == std::this_thread::get_id();
  return is_alone ? nullptr : "two threads use a communicator at once";
}

/// Calls `move(count, type)` with MPI's forms of these, if all ranks have made the same call.
template <class Move>
ncclResult_t collective(const std::string& name, std::size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream, const Move& move) {
  if (const char* rule = start_using(*comm)) return fault(rule);
  note_call(name, count, type);
  const std::array<std::size_t, 4> own{std::hash<std::string>()(name), count,
                                       static_cast<std::size_t>(type),
                                       static_cast<std::size_t>(root)};
  std::vector all(static_cast<std::size_t>(comm->size), own);
  PMPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all.data(), sizeof(own), MPI_BYTE, comm->ranks);
  const bool agree = std::ranges::count(all, own) == comm->size;
  if (agree) {
    wait_for(stream);
    move(static_cast<int>(count), type == ncclUint8     ? MPI_BYTE
                                  : type == ncclFloat32 ? MPI_FLOAT
                                                        : MPI_DOUBLE);
  }
  comm->user = std::thread::id();
  return agree ? ncclSuccess : fault("the ranks differ in a collective");
}

/// Whether `own` is this rank's slot of `all`, as NCCL demands of a call in place.
bool is_in_place(const void* own, const void* all, std::size_t count, ncclDataType_t type,
                 ncclComm_t comm) {
  const std::size_t bytes = count * (type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 8);
  return own == static_cast<const char*>(all) + comm->rank * bytes;
}

ncclResult_t run_group(const std::vector<Operation>& operations) {
  if (!operations.empty()) wait_for(operations.front().stream);
  std::vector<MPI_Request> requests(operations.size());
  for (std::size_t k = 0; const Operation& each : operations) {
    if (each.target != nullptr) {
      PMPI_Irecv(each.target, each.count, MPI_BYTE, each.peer, 0, each.comm->ranks, &requests[k++]);
    } else {
      MPI_Issend(each.source, each.count, MPI_BYTE, each.peer, 0, each.comm->ranks, &requests[k++]);
      note_call("send", each.count, ncclUint8);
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
  if (const char* rule = start_using(comm)) return fault(rule);
  if (operation.peer < 0 || operation.peer >= comm.size) return fault("there is no such peer");
  if (!grouped.empty() && grouped.front().stream != operation.stream) {
    return fault("a group uses two streams");
  }
  ncclGroupStart();
  grouped.push_back(operation);
  return ncclGroupEnd();
}

}  // namespace

NcclLog take_nccl_log() {
  const std::scoped_lock lock(log_mutex);
  return std::exchange(nccl_log, {});
}

void use_gpu(int gpu) { claimed_gpu = gpu; }

void fail_nccl() { next_use_fails = true; }

void set_nccl_patience(std::chrono::milliseconds patience) { group_patience = patience; }

}  // namespace fusestep::test

using namespace fusestep::test;

std::string fusestep::detail::gpu_for_nccl(const Device& /*device*/) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return "GPU " + std::to_string(claimed_gpu.value_or(rank)) + " of ";
}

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
  (*comm)->rank = rank;
  MPI_Comm_size((*comm)->ranks, &(*comm)->size);
  change_log([](NcclLog& log) { ++log.opened; });
  ncclUniqueId first = id;
  PMPI_Bcast(&first, sizeof(first), MPI_BYTE, 0, (*comm)->ranks);
  if (id.internal[0] == 0 || std::memcmp(&first, &id, sizeof(id)) != 0) {
    return fault("the ranks have no common id");
  }
  return ranks == (*comm)->size ? ncclSuccess : fault("the number of ranks is wrong");
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (group_depth > 0) return fault("a communicator ends inside a group");
  if (comm->has_ended.exchange(true)) return fault("a communicator ends twice");
  change_log([](NcclLog& log) { ++log.aborted; });
  MPI_Comm_free(&comm->ranks);
  return ncclSuccess;
}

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

ncclResult_t ncclReduceScatter(const void* terms, void* sums, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t /*operation*/, ncclComm_t comm,
                               cudaStream_t stream) {
  if (!is_in_place(sums, terms, count, type, comm)) return fault("a slot is out of place");
  return collective("reduce-scatter", count, type, 0, comm, stream, [&](int n, MPI_Datatype real) {
    std::vector<double> result(count);
    PMPI_Reduce_scatter_block(terms, result.data(), n, real, MPI_SUM, comm->ranks);
    std::memcpy(sums, result.data(), count * (type == ncclFloat32 ? 4 : 8));
  });
}

ncclResult_t ncclAllGather(const void* own, void* all, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  if (!is_in_place(own, all, count, type, comm)) return fault("a slot is out of place");
  return collective("all-gather", count, type, 0, comm, stream, [&](int n, MPI_Datatype unit) {
    PMPI_Allgather(MPI_IN_PLACE, 0, unit, all, n, unit, comm->ranks);
  });
}

ncclResult_t ncclReduce(const void* terms, void* sums, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t /*operation*/, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce", count, type, root, comm, stream, [&](int n, MPI_Datatype real) {
    const bool overwrites = comm->rank == root && terms == sums;
    PMPI_Reduce(overwrites ? MPI_IN_PLACE : terms, sums, n, real, MPI_SUM, root, comm->ranks);
  });
}

ncclResult_t ncclBroadcast(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (source != target) return fault("a slot is out of place");
  return collective("broadcast", count, type, root, comm, stream, [&](int n, MPI_Datatype unit) {
    PMPI_Bcast(target, n, unit, root, comm->ranks);
  });
}

// NOLINTEND(readability-identifier-naming)
