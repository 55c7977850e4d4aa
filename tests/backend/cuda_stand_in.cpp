// SPDX-License-Identifier: Apache-2.0
// The rules are those of the CUDA programming guide for several devices and for stream capture in
// its global mode.

#include "backend/cuda_stand_in.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

struct CUstream_st {
  int gpu = 0;
  bool is_captured = false;
  bool is_joined = true;  // all its captured work has reached the stream that began the capture
};

struct CUevent_st {
  cudaStream_t captured_on = nullptr;
};

namespace fusestep::test {
namespace {

constexpr int gpus = 8;

struct Node {
  int current = 0;
  CUstream_st null_streams[gpus] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  std::map<const void*, int> allocations;
  std::set<cudaStream_t> captured;
  bool has_launched = false;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  CudaLog log;
};

Node& node() {
  static auto* const only = new Node;  // the runtime is called until the process ends
  return *only;
}

cudaStream_t resolved(cudaStream_t stream) {
  return stream != nullptr ? stream : &node().null_streams[node().current];
}

cudaError_t forbidden_in_capture(const char* call) {
  if (!node().captured.empty()) node().log.faults.push_back(std::string(call) + " in a capture");
  return cudaSuccess;
}

cudaError_t enqueue(const char* call, cudaStream_t stream) {
  if (resolved(stream)->is_captured) {
    stream->is_joined = false;
    return cudaSuccess;
  }
  return forbidden_in_capture(call);
}

cudaError_t allocate_on(int gpu, void** address, std::size_t bytes) {
  if (bytes == 0 && node().mode == cudaStreamCaptureModeRelaxed)
    return *address = nullptr, cudaSuccess;
  *address = std::calloc(bytes / 256 + 1, 256);
  if (gpu >= 0) {
    node().allocations[*address] = gpu;
    node().log.allocated_on.insert(gpu);
  }
  return forbidden_in_capture("an allocation");
}

cudaError_t release(void* address) {
  node().allocations.erase(address);
  std::free(address);
  return forbidden_in_capture("freeing memory");
}

}  // namespace

CudaLog take_cuda_log() { return std::exchange(node().log, {}); }

// NOLINTBEGIN(readability-identifier-naming,readability-named-parameter): CUDA's names
extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = gpus, cudaSuccess; }
cudaError_t cudaGetDevice(int* gpu) { return *gpu = node().current, cudaSuccess; }
cudaError_t cudaSetDevice(int gpu) {
  node().log.entered.insert(node().current = gpu);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = properties->sharedMemPerMultiprocessor = 49152;
  properties->warpSize = 32;
  for (int& size : properties->maxGridSize) size = 65535;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 0, cudaSuccess;
}

// A context is the address of its GPU's null stream.

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&node().null_streams[resolved(stream)->gpu]);
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  cudaSetDevice(reinterpret_cast<cudaStream_t>(context)->gpu);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* gpu) { return *gpu = node().current, CUDA_SUCCESS; }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate_on(node().current, address, bytes);
}
cudaError_t cudaMallocHost(void** address, size_t bytes) { return allocate_on(-1, address, bytes); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate_on(-1, address, bytes);
}
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (const auto found = node().allocations.find(address); found != node().allocations.end()) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = found->second;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  std::memcpy(target, source, bytes);
  return forbidden_in_capture("cudaMemcpy");
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  return cudaMemcpy(target, source, bytes, cudaMemcpyDefault);  // the host's side is pageable
}
cudaError_t cudaMemcpyToSymbol(const void*, const void*, size_t, size_t, cudaMemcpyKind) {
  return forbidden_in_capture("cudaMemcpyToSymbol");
}
cudaError_t cudaMemset(void*, int, size_t) { return forbidden_in_capture("cudaMemset"); }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return enqueue("cudaMemsetAsync", stream);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return *stream = new CUstream_st{node().current}, cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return forbidden_in_capture("a wait"); }
cudaError_t cudaDeviceSynchronize() { return forbidden_in_capture("a wait"); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return forbidden_in_capture("a query"); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->captured_on = resolved(stream)->is_captured ? stream : nullptr;
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (event->captured_on == nullptr) return cudaSuccess;
  if (stream->is_captured) event->captured_on->is_joined = true;
  stream->is_captured = true;
  node().captured.insert(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->is_captured = true;
  node().captured.insert(stream);
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, node().mode), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      resolved(stream)->is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t*) {
  for (cudaStream_t stream : std::exchange(node().captured, {})) {
    if (stream != origin && !stream->is_joined) node().log.faults.emplace_back("unjoined work");
    *stream = {stream->gpu};
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->maxDynamicSharedSizeBytes = 49152;
  attributes->numRegs = 64;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  // Kokkos's first kernel reports the architecture that it was compiled for.
  if (!std::exchange(node().has_launched, true)) **static_cast<int**>(arguments[0]) = 900;
  if (resolved(stream)->gpu != node().current) {
    node().log.faults.emplace_back("a launch on a stream of a GPU that is not current");
  }
  node().log.launched_on.insert(resolved(stream)->gpu);
  if (resolved(stream)->is_captured) ++node().log.captured_launches;
  return enqueue("a launch outside the graph", stream);
}
}
// NOLINTEND(readability-identifier-naming,readability-named-parameter)

}  // namespace fusestep::test
