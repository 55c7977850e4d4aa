// SPDX-License-Identifier: Apache-2.0
#pragma once

// The part of NCCL's interface that the library uses. CI also compiles it against the real header.

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming,performance-enum-size): NCCL's names and types

using cudaStream_t = struct StandInStream*;
using ncclComm_t = struct StandInComm*;

struct ncclUniqueId {
  char internal[128];
};

enum ncclResult_t { ncclSuccess, ncclInvalidUsage = 5, ncclRemoteError };
enum ncclDataType_t { ncclUint8 = 1, ncclFloat32 = 7, ncclFloat64 };
enum ncclRedOp_t { ncclSum };

const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* terms, void* sums, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                               cudaStream_t stream);
ncclResult_t ncclAllGather(const void* own, void* all, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* terms, void* sums, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);

// NOLINTEND(readability-identifier-naming,performance-enum-size)
