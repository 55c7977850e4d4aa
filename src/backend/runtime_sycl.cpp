// SPDX-License-Identifier: Apache-2.0
#include "backend/runtime.hpp"

#include <fusestep/error.hpp>

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace fusestep::detail::backend {
namespace {

namespace graphs = sycl::ext::oneapi::experimental;

const std::vector<sycl::device>& all_devices() {
  static const auto* const devices = new std::vector(sycl::device::get_devices());
  return *devices;
}

sycl::queue& queue_at(Stream stream) {
  if (stream == 0) throw Error("the stream is null, expected the address of a sycl::queue");
  return *reinterpret_cast<sycl::queue*>(stream);
}

bool is_recording(const sycl::queue& queue) {
  return queue.ext_oneapi_get_state() == graphs::queue_state::recording;
}

/// At exit, SYCL waits for its threads, which a forked child does not have. So the child ends
/// before the exit handlers that it has inherited.
void exit_without_sycl() {
  if (!Kokkos::is_initialized()) return;
  const auto end = [](int status, void* /*unused*/) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  on_exit(end, nullptr);
}

[[maybe_unused]] const int in_forked_children = pthread_atfork(nullptr, nullptr, exit_without_sycl);

}  // namespace

int gpu_count() { return static_cast<int>(all_devices().size()); }
std::optional<int> current_gpu() { return {}; }
void set_current_gpu(int /*gpu*/) {}
std::optional<int> gpu_holding(const void* /*address*/) { return {}; }
std::string bus_id_of(int /*gpu*/) { return {}; }

int gpu_of(const Space& space) {
  // A tile of a GPU counts as that GPU, unless the runtime lists the tiles themselves.
  const std::vector<sycl::device>& all = all_devices();
  sycl::device device = space.sycl_queue().get_device();
  while (std::ranges::count(all, device) == 0) {
    device = device.get_info<sycl::info::device::parent_device>();
  }
  return static_cast<int>(std::ranges::find(all, device) - all.begin());
}

std::string device_name(const Space& space) {
  return space.sycl_queue().get_device().get_info<sycl::info::device::name>();
}

std::int64_t free_memory(const Space& space) {
  return static_cast<std::int64_t>(
      space.sycl_queue().get_device().get_info<sycl::info::device::max_mem_alloc_size>());
}

bool runs_on_cpu(const Space& space) { return space.sycl_queue().get_device().is_cpu(); }

// Memory must be freed in the context of the queue that allocated it.
Space::memory_space memory_of(const Space& space) {
  return Space::memory_space(space.sycl_queue());
}

std::size_t memory_id(const Space& space) {
  const sycl::queue& queue = space.sycl_queue();
  return std::hash<sycl::context>()(queue.get_context()) + static_cast<std::size_t>(gpu_of(space));
}

Stream new_stream(int gpu, bool /*follows_null_stream*/) {
  return reinterpret_cast<Stream>(new sycl::queue(all_devices().at(static_cast<std::size_t>(gpu)),
                                                  sycl::property::queue::in_order()));
}

Space instance_on(Stream stream) {
  if (!queue_at(stream).is_in_order()) {
    throw Error("the stream is a sycl::queue that is out of order, expected an in-order one");
  }
  return Space(queue_at(stream));
}

bool runs_on(const Space& space, Stream stream) { return space.sycl_queue() == queue_at(stream); }

void order_streams(Stream leader, Stream follower) {
  queue_at(follower).ext_oneapi_submit_barrier({queue_at(leader).ext_oneapi_submit_barrier()});
}

Stream stream_of(const Space& space) { return reinterpret_cast<Stream>(&space.sycl_queue()); }

std::shared_ptr<const Space> instance_beside(const Space& space) {
  const sycl::queue& queue = space.sycl_queue();
  return std::make_shared<const Space>(
      sycl::queue(queue.get_context(), queue.get_device(), sycl::property::queue::in_order()));
}

Event record_event(const Space& space) {
  return std::make_shared<sycl::event>(space.sycl_queue().ext_oneapi_submit_barrier());
}

// It waits rather than polls, because only a wait is sure to make a queue start its work.
bool has_happened(const Event& event) {
  static_cast<sycl::event*>(event.get())->wait_and_throw();
  return true;
}

void await_event(const Space& space, const Event& event) {
  space.sycl_queue().ext_oneapi_submit_barrier({*static_cast<sycl::event*>(event.get())});
}

bool is_capturing(Stream stream) { return is_recording(queue_at(stream)); }
bool is_capturing(const Space& space) { return is_recording(space.sycl_queue()); }

// Kokkos keeps the events of its latest launches of teams, and waits for each before it uses that
// launch's scratch memory again. Waiting for an event in a graph throws, and the queue's order
// protects the memory anyway.
void launch_teams(const Space& space, const std::function<void()>& launch) {
  launch();
  if (!is_capturing(space)) return;
  auto& instance = *space.impl_internal_space_instance();
  for (int slot = 0; slot < instance.m_n_team_scratch; ++slot) {
    instance.register_team_scratch_event(slot, {});
  }
}

std::function<void()> capture(const Space& space, const std::function<void()>& enqueue) {
  sycl::queue queue = space.sycl_queue();
  graphs::command_graph graph(queue.get_context(), queue.get_device());
  graph.begin_recording(queue);
  try {
    enqueue();
  } catch (...) {
    graph.end_recording();
    throw;
  }
  graph.end_recording();
  return [queue, executable = graph.finalize()]() mutable { queue.ext_oneapi_graph(executable); };
}

}  // namespace fusestep::detail::backend
