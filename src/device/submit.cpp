// SPDX-License-Identifier: Apache-2.0
#include "device/submit.hpp"

#include "backend/backend.hpp"
#include "device/device.hpp"
#include "device/first_launch.hpp"
#include "formats/panels.hpp"

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <variant>

namespace fusestep::detail {
namespace {

void run_share(const Launch& launch, Range share, int thread) {
  if (share.empty()) return;
  const Chunk* chunks = launch.chunks;
  const PanelScope panels(chunks == nullptr
                              ? INT64_MAX / 2
                              : chunks[share.end - 1].work_end - chunks[share.begin].work_end +
                                    chunks[share.begin].count);
  launch.on_thread(launch.kernel.data(), share, thread);
}

struct ShareOfThread {
  const Launch* launch;
  int threads;

  void operator()(std::int64_t index) const {
    const auto thread = static_cast<int>(index);
    const Range share = launch->chunks == nullptr
                            ? Range{.end = launch->items}.part(thread, threads)
                            : share_of_chunks(launch->chunks, launch->items, thread, threads);
    run_share(*launch, share, thread);
  }
};

void run_on_host(const Device& device, const Launch& launch) {
  using Host = Kokkos::DefaultHostExecutionSpace;
  using Index = Kokkos::IndexType<std::int64_t>;
  const Host& space = std::get<Host>(device.execution().impl_instance());
  const std::int64_t useful = std::min(launch.items, launch.most_threads);
  const int threads =
      useful == 1 ? 1 : static_cast<int>(std::min<std::int64_t>(space.concurrency(), useful));
  // Going through Kokkos would take longer than a little work. But a profiler sees only what Kokkos
  // launches, and a thread pool may still be running the caller's previous kernel.
  if (threads == 1 && !FUSESTEP_THREAD_POOL && !Kokkos::Tools::profileLibraryLoaded()) {
    return run_share(launch, {.end = launch.items}, 0);
  }
  Kokkos::parallel_for(*launch.label, Kokkos::RangePolicy<Host, Index>(space, 0, threads),
                       ShareOfThread{&launch, threads});
  if (FUSESTEP_THREAD_POOL) space.fence(*launch.label);  // its threads read the caller's stack
}

}  // namespace

void run(const Device& device, const Launch& launch) {
  if (!device.is_host()) make_first_launches(device);
  if (launch.enqueue != nullptr) return launch.enqueue(device, launch);
  run_on_host(device, launch);
}

void submit(const Device& device, const Launch& launch) {
  if (launch.items == 0) return;
  if (device.stays_on_thread()) return run_share(launch, {.end = launch.items}, 0);
  if (const auto& launcher = device.tuning().launcher) return launcher(device, launch);
  run(device, launch);
}

}  // namespace fusestep::detail
