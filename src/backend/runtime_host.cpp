// SPDX-License-Identifier: Apache-2.0
// A Kokkos without a device has no GPUs, streams or graphs.

#include "backend/runtime.hpp"

#include <fusestep/error.hpp>

namespace fusestep::detail::backend {
namespace {

[[noreturn]] void refuse_without_device(const std::string& what) {
  throw Error(what + " needs a CUDA, HIP or SYCL Kokkos, which this build of FuseStep lacks");
}

}  // namespace

int gpu_count() { return 0; }
std::optional<int> current_gpu() { return {}; }
void set_current_gpu(int /*gpu*/) { refuse_without_device("a GPU"); }
std::optional<int> gpu_holding(const void* /*address*/) { return {}; }
std::string bus_id_of(int /*gpu*/) { return {}; }

int gpu_of(const Space& /*space*/) { refuse_without_device("a GPU"); }
std::string device_name(const Space& /*space*/) { return "the host"; }
std::int64_t free_memory(const Space& /*space*/) { refuse_without_device("a GPU"); }
bool runs_on_cpu(const Space& /*space*/) { return true; }
Space::memory_space memory_of(const Space& /*space*/) { return {}; }
std::size_t memory_id(const Space& /*space*/) { return 0; }

Stream new_stream(int /*gpu*/, bool /*follows_null_stream*/) { refuse_without_device("a stream"); }
Space instance_on(Stream /*stream*/) { refuse_without_device("a stream"); }
bool runs_on(const Space& /*space*/, Stream /*stream*/) { return false; }
void order_streams(Stream /*leader*/, Stream /*follower*/) { refuse_without_device("a stream"); }

Stream stream_of(const Space& /*space*/) { return 0; }
std::shared_ptr<const Space> instance_beside(const Space& /*space*/) {
  refuse_without_device("a stream");
}

Event record_event(const Space& /*space*/) { refuse_without_device("an event"); }
bool has_happened(const Event& /*event*/) { refuse_without_device("an event"); }
void await_event(const Space& /*space*/, const Event& /*event*/) {
  refuse_without_device("an event");
}

bool is_capturing(Stream /*stream*/) { return false; }
bool is_capturing(const Space& /*space*/) { return false; }
void launch_teams(const Space& /*space*/, const std::function<void()>& launch) { launch(); }
std::function<void()> capture(const Space& /*space*/, const std::function<void()>& /*enqueue*/) {
  refuse_without_device("a graph");
}

}  // namespace fusestep::detail::backend
