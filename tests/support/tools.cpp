// SPDX-License-Identifier: Apache-2.0
#include "support/tools.hpp"

#include "support/tuned.hpp"

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#define FUSESTEP_TEST_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define FUSESTEP_TEST_ASAN
#endif
#endif

#ifdef FUSESTEP_TEST_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace fusestep::test {
namespace {

// Tools callbacks take no context, so their state is global.
std::map<const char*, Allocation> live;
std::optional<Activity> watched;
std::int64_t bytes_since_watch = 0;
int device_work_depth = 0;  // a deep copy may launch a kernel

std::thread::id watching_thread;

/// Only the thread that called `watch` is recorded, which leaves out an exchange in the background.
bool is_watched() { return std::this_thread::get_id() == watching_thread && watched; }

void set_poisoned([[maybe_unused]] const char* data, [[maybe_unused]] const Allocation& allocation,
                  [[maybe_unused]] bool poisoned) {
#ifdef FUSESTEP_TEST_ASAN
  if (!device_memory_is_poisoned()) return;
  if (allocation.label.starts_with("FuseStep::Exchange::staging")) return;  // host memory
  (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(data, allocation.bytes);
#endif
}

void begin_device_work() {
  if (!device_memory_is_poisoned() || device_work_depth++ > 0) return;
  for (const auto& [data, allocation] : live) set_poisoned(data, allocation, false);
}

void end_device_work() {
  if (!device_memory_is_poisoned() || --device_work_depth > 0) return;
  for (const auto& [data, allocation] : live) set_poisoned(data, allocation, true);
}

void begin_kernel(const char* label, std::uint32_t /*device*/, std::uint64_t* /*id*/) {
  if (is_watched()) watched->kernels.emplace_back(label);
  begin_device_work();
}

void end_kernel(std::uint64_t /*id*/) { end_device_work(); }

void begin_copy(Kokkos_Profiling_SpaceHandle /*space*/, const char* destination,
                const void* /*data*/, Kokkos_Profiling_SpaceHandle /*space*/, const char* source,
                const void* /*data*/, std::uint64_t /*bytes*/) {
  if (is_watched()) watched->copies.push_back(std::string(destination) + " <- " + source);
  begin_device_work();
}

void begin_fence(const char* label, std::uint32_t /*device*/, std::uint64_t* /*id*/) {
  if (is_watched()) watched->fences.emplace_back(label);
}

void begin_region(const char* label) {
  if (is_watched()) watched->regions.emplace_back(label);
}

/// Kokkos reports the address of the header that precedes a View's data.
const char* data_after(const void* header) {
  return static_cast<const char*>(header) + sizeof(Kokkos::Impl::SharedAllocationHeader);
}

void allocate(Kokkos_Profiling_SpaceHandle /*space*/, const char* label, const void* header,
              std::uint64_t bytes) {
  // On CUDA, Kokkos reports an empty allocation at each launch of teams.
  if (bytes == 0) return;
  const Allocation allocation{label, static_cast<std::int64_t>(bytes)};
  if (watched) watched->allocations.push_back(allocation.label);
  if (!allocation.label.starts_with("FuseStep::")) return;
  live.emplace(data_after(header), allocation);
  set_poisoned(data_after(header), allocation, device_work_depth == 0);
  bytes_since_watch += allocation.bytes;
  if (watched) watched->peak_bytes = std::max(watched->peak_bytes, bytes_since_watch);
}

void deallocate(Kokkos_Profiling_SpaceHandle /*space*/, const char* /*label*/, const void* header,
                std::uint64_t /*bytes*/) {
  const auto found = live.find(data_after(header));
  if (found == live.end()) return;
  set_poisoned(found->first, found->second, false);
  bytes_since_watch -= found->second.bytes;
  live.erase(found);
}

/// By default Kokkos fences around each kernel for a tool, which would hide a fence that we forgot.
void ask_for_no_fences(std::uint32_t /*count*/,
                       Kokkos::Tools::Experimental::ToolSettings* settings) {
  settings->requires_global_fencing = false;
}

}  // namespace

void install_tools() {
  watching_thread = std::this_thread::get_id();
  current_tuning().memory_is_remote = device_memory_is_poisoned();
  namespace tools = Kokkos::Tools::Experimental;
  tools::set_request_tool_settings_callback(ask_for_no_fences);
  tools::set_begin_parallel_for_callback(begin_kernel);
  tools::set_end_parallel_for_callback(end_kernel);
  tools::set_begin_parallel_reduce_callback(begin_kernel);
  tools::set_end_parallel_reduce_callback(end_kernel);
  tools::set_begin_parallel_scan_callback(begin_kernel);
  tools::set_end_parallel_scan_callback(end_kernel);
  tools::set_begin_deep_copy_callback(begin_copy);
  tools::set_end_deep_copy_callback(end_device_work);
  tools::set_begin_fence_callback(begin_fence);
  tools::set_push_region_callback(begin_region);
  tools::set_allocate_data_callback(allocate);
  tools::set_deallocate_data_callback(deallocate);
}

bool device_memory_is_poisoned() {
#ifdef FUSESTEP_TEST_ASAN
  return std::is_same_v<Kokkos::DefaultExecutionSpace, Kokkos::DefaultHostExecutionSpace>;
#else
  return false;
#endif
}

Unpoisoned::Unpoisoned() { begin_device_work(); }
Unpoisoned::~Unpoisoned() { end_device_work(); }

Activity watch(const std::function<void()>& action) {
  watched.emplace();
  bytes_since_watch = 0;
  action();
  return std::exchange(watched, std::nullopt).value_or(Activity{});
}

const std::map<const char*, Allocation>& library_allocations() { return live; }

}  // namespace fusestep::test
