// SPDX-License-Identifier: Apache-2.0
#pragma once

// The calls to a device's runtime that Kokkos does not offer. CMake picks the runtime_*.cpp that
// defines them. Only the functions that take or return a Space need Kokkos to be running.

#include "backend.hpp"

#include <Kokkos_Core.hpp>

#if FUSESTEP_OPENMP
#include <omp.h>
#endif

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

namespace fusestep::detail::backend {

using Space = Kokkos::DefaultExecutionSpace;
/// A cudaStream_t, a hipStream_t, or the address of an in-order sycl::queue.
using Stream = std::uintptr_t;

/// Whether the default space is OpenMP, whose instances each have a number of threads.
inline constexpr bool has_threads = !has_device && std::is_constructible_v<Space, int>;

/// Returns an instance of the default space, with `count` threads if `has_threads`.
template <class Default = Space>
Default with_threads([[maybe_unused]] int count) {
  if constexpr (has_threads) {
    return Default(count);
  } else {
    return {};
  }
}

/// Whether a child process can go on with its parent's Kokkos, after `prepare_for_fork`.
inline constexpr bool survives_fork = !has_device && !FUSESTEP_THREAD_POOL;

/// A child has none of its parent's threads, and GCC's OpenMP would wait for them for ever. After
/// this, parent and child each start new ones.
inline void prepare_for_fork() {
#if FUSESTEP_OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}

// GPUs are numbered as their runtime lists them.

int gpu_count();
/// The calling thread's current GPU. SYCL has no current GPU, so the result is empty there.
std::optional<int> current_gpu();
void set_current_gpu(int gpu);
/// The GPU whose memory holds `address`. The result is empty for host memory, for managed memory,
/// and where the runtime cannot tell.
std::optional<int> gpu_holding(const void* address);

/// Tells a machine's GPUs apart, whichever of them a process can see. Only CUDA and HIP have one.
std::string bus_id_of(int gpu);

int gpu_of(const Space& space);
std::string device_name(const Space& space);
/// True for a SYCL device on a CPU, whose memory the host and MPI can reach.
bool runs_on_cpu(const Space& space);
/// The most bytes that a GPU could still allocate, as far as its runtime knows.
std::int64_t free_memory(const Space& space);
/// The memory space in which to allocate for the instance.
Space::memory_space memory_of(const Space& space);
/// Equal for instances that can use each other's allocations.
std::size_t memory_id(const Space& space);

/// A stream of the current GPU that is never destroyed. With `follows_null_stream` it takes turns
/// with the null stream of CUDA or HIP, as Kokkos's own stream does.
Stream new_stream(int gpu, bool follows_null_stream);
/// Returns an instance that runs on `stream`. A null stream means that of the current GPU.
Space instance_on(Stream stream);
bool runs_on(const Space& space, Stream stream);
/// Later work on `follower` starts after the present work on `leader`. The host does not wait. If
/// `leader` is being captured, `follower` joins the capture.
void order_streams(Stream leader, Stream follower);

/// The stream of an instance, as `instance_on` takes it; 0 on the host.
Stream stream_of(const Space& space);
/// Returns an instance on the same GPU with a stream of its own, which waits for no other stream.
/// The last copy of the pointer destroys that stream.
std::shared_ptr<const Space> instance_beside(const Space& space);

using Event = std::shared_ptr<void>;
/// Returns an event that happens when the instance's present work has ended.
Event record_event(const Space& space);
/// Any thread may ask. The question may wait for the event.
bool has_happened(const Event& event);
/// Later work on the instance starts after the event. The host does not wait.
void await_event(const Space& space, const Event& event);

/// Whether work that is enqueued now goes into a graph, and does not run.
bool is_capturing(Stream stream);
bool is_capturing(const Space& space);
/// Runs `launch`, which launches teams on the instance. Kokkos manages their scratch memory in ways
/// that a capture would not survive, although we ask for none that it has to allocate.
void launch_teams(const Space& space, const std::function<void()>& launch);
/// Launches on a host space are never captured, so this overload just runs `launch`.
template <class HostSpace>
void launch_teams(const HostSpace& /*space*/, const std::function<void()>& launch) {
  launch();
}
/// Captures what `enqueue` puts on the instance, and returns a function that replays it there.
std::function<void()> capture(const Space& space, const std::function<void()>& enqueue);

}  // namespace fusestep::detail::backend
