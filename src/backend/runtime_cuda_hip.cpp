// SPDX-License-Identifier: Apache-2.0
#include "backend/runtime.hpp"

#include <fusestep/error.hpp>

#include <array>
#include <memory>
#include <type_traits>

/// Calls a function of the runtime, and throws if it fails.
#define FUSESTEP_CALL_GPU(name, ...) check_gpu(FUSESTEP_GPU(name)(__VA_ARGS__), #name)

namespace fusestep::detail::backend {
namespace {

using NativeStream = FUSESTEP_GPU(Stream_t);
using NativeEvent = FUSESTEP_GPU(Event_t);

/// Also clears the runtime's last error, which somebody else's next launch would otherwise report.
bool has_failed(FUSESTEP_GPU(Error_t) status) {
  if (status == FUSESTEP_GPU(Success)) return false;
  static_cast<void>(FUSESTEP_GPU(GetLastError)());
  return true;
}

void check_gpu(FUSESTEP_GPU(Error_t) status, const std::string& call) {
  if (has_failed(status)) {
    throw Error((kind == Kind::cuda ? "cuda" : "hip") + call +
                " failed: " + FUSESTEP_GPU(GetErrorString)(status));
  }
}

NativeStream native(Stream stream) { return reinterpret_cast<NativeStream>(stream); }

/// Wraps a runtime handle in a shared pointer whose last copy destroys it.
template <class Handle, class Destroy>
std::shared_ptr<std::remove_pointer_t<Handle>> owning(Handle handle, Destroy destroy) {
  return {handle, [destroy](Handle owned) { has_failed(destroy(owned)); }};
}

auto recorded_event(Stream stream) {
  NativeEvent created{};
  FUSESTEP_CALL_GPU(EventCreateWithFlags, &created, FUSESTEP_GPU(EventDisableTiming));
  auto event = owning(created, &FUSESTEP_GPU(EventDestroy));
  FUSESTEP_CALL_GPU(EventRecord, event.get(), native(stream));
  return event;
}

/// Calls `make` with the instance's GPU current, since the runtime creates streams and events on
/// the current GPU.
template <class Make>
auto on_gpu_of(const Space& space, const Make& make) {
  int former = current_gpu().value_or(0);
  set_current_gpu(gpu_of(space));
  const auto restore = [](const int* gpu) { has_failed(FUSESTEP_GPU(SetDevice)(*gpu)); };
  const std::unique_ptr<int, decltype(restore)> guard(&former, restore);
  return make();
}

}  // namespace

int gpu_count() {
  int count = 0;
  FUSESTEP_CALL_GPU(GetDeviceCount, &count);
  return count;
}

std::optional<int> current_gpu() {
  int gpu = 0;
  FUSESTEP_CALL_GPU(GetDevice, &gpu);
  return gpu;
}

void set_current_gpu(int gpu) { FUSESTEP_CALL_GPU(SetDevice, gpu); }

std::optional<int> gpu_holding(const void* address) {
  FUSESTEP_GPU_POINTER_ATTRIBUTES attributes{};
  if (has_failed(FUSESTEP_GPU(PointerGetAttributes)(&attributes, address)) ||
      attributes.type != FUSESTEP_GPU(MemoryTypeDevice)) {
    return {};
  }
  return attributes.device;
}

std::string bus_id_of(int gpu) {
  std::array<char, 32> id{};
  FUSESTEP_CALL_GPU(DeviceGetPCIBusId, id.data(), static_cast<int>(id.size()), gpu);
  return id.data();
}

int gpu_of(const Space& space) { return space.FUSESTEP_GPU_MEMBER(device)(); }

std::string device_name(const Space& space) {
  return space.FUSESTEP_GPU_MEMBER(device_prop)().name;
}

std::int64_t free_memory(const Space& space) {
  return on_gpu_of(space, [] {
    std::size_t free = 0;
    std::size_t total = 0;
    FUSESTEP_CALL_GPU(MemGetInfo, &free, &total);
    return static_cast<std::int64_t>(free);
  });
}

bool runs_on_cpu(const Space& /*space*/) { return false; }

// Kokkos allocates on the GPU of the instance that it is given, whatever the memory space's.
Space::memory_space memory_of(const Space& /*space*/) { return {}; }

std::size_t memory_id(const Space& space) { return static_cast<std::size_t>(gpu_of(space)); }

Stream new_stream(int /*gpu*/, bool follows_null_stream) {
  NativeStream stream{};
  FUSESTEP_CALL_GPU(
      StreamCreateWithFlags, &stream,
      follows_null_stream ? FUSESTEP_GPU(StreamDefault) : FUSESTEP_GPU(StreamNonBlocking));
  return reinterpret_cast<Stream>(stream);
}

Space instance_on(Stream stream) { return Space(native(stream)); }

bool runs_on(const Space& space, Stream stream) { return stream_of(space) == stream; }

void order_streams(Stream leader, Stream follower) {
  FUSESTEP_CALL_GPU(StreamWaitEvent, native(follower), recorded_event(leader).get(), 0);
}

Stream stream_of(const Space& space) {
  return reinterpret_cast<Stream>(space.FUSESTEP_GPU_MEMBER(stream)());
}

std::shared_ptr<const Space> instance_beside(const Space& space) {
  return on_gpu_of(space, [&] {
    const auto stream =
        owning(native(new_stream(gpu_of(space), false)), &FUSESTEP_GPU(StreamDestroy));
    return std::shared_ptr<const Space>(new Space(stream.get()),
                                        [stream](const Space* instance) { delete instance; });
  });
}

Event record_event(const Space& space) {
  return on_gpu_of(space, [&] { return recorded_event(stream_of(space)); });
}

bool has_happened(const Event& event) {
  const auto status = FUSESTEP_GPU(EventQuery)(static_cast<NativeEvent>(event.get()));
  if (status == FUSESTEP_GPU(ErrorNotReady)) return !has_failed(status);
  check_gpu(status, "EventQuery");
  return true;
}

void await_event(const Space& space, const Event& event) {
  on_gpu_of(space, [&] {
    FUSESTEP_CALL_GPU(StreamWaitEvent, native(stream_of(space)),
                      static_cast<NativeEvent>(event.get()), 0);
  });
}

bool is_capturing(Stream stream) {
  FUSESTEP_GPU(StreamCaptureStatus) status{};
  FUSESTEP_CALL_GPU(StreamIsCapturing, native(stream), &status);
  return status != FUSESTEP_GPU(StreamCaptureStatusNone);
}

bool is_capturing(const Space& space) { return is_capturing(stream_of(space)); }

// Kokkos allocates 0 bytes at each launch of teams, and only the relaxed capture mode allows any
// allocation during a capture.
void launch_teams(const Space& /*space*/, const std::function<void()>& launch) {
  auto mode = FUSESTEP_GPU(StreamCaptureModeRelaxed);
  FUSESTEP_CALL_GPU(ThreadExchangeStreamCaptureMode, &mode);
  const auto restore = [](auto* former) {
    has_failed(FUSESTEP_GPU(ThreadExchangeStreamCaptureMode)(former));
  };
  const std::unique_ptr<decltype(mode), decltype(restore)> guard(&mode, restore);
  launch();
}

std::function<void()> capture(const Space& space, const std::function<void()>& enqueue) {
  const NativeStream stream = native(stream_of(space));
  FUSESTEP_GPU(Graph_t) recorded{};
  FUSESTEP_CALL_GPU(StreamBeginCapture, stream, FUSESTEP_GPU(StreamCaptureModeGlobal));
  try {
    enqueue();
  } catch (...) {
    if (!has_failed(FUSESTEP_GPU(StreamEndCapture)(stream, &recorded))) {
      has_failed(FUSESTEP_GPU(GraphDestroy)(recorded));
    }
    throw;
  }
  FUSESTEP_CALL_GPU(StreamEndCapture, stream, &recorded);
  const auto graph = owning(recorded, &FUSESTEP_GPU(GraphDestroy));
  FUSESTEP_GPU(GraphExec_t) created{};
  FUSESTEP_CALL_GPU(GraphInstantiateWithFlags, &created, graph.get(), 0);
  return [stream, executable = owning(created, &FUSESTEP_GPU(GraphExecDestroy))] {
    FUSESTEP_CALL_GPU(GraphLaunch, executable.get(), stream);
  };
}

}  // namespace fusestep::detail::backend
