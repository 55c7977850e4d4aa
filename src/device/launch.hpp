// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/runtime.hpp"
#include "../plan/chunks.hpp"
#include "cpu_walk.hpp"
#include "device.hpp"
#include "first_launch.hpp"
#include "gpu_walk.hpp"
#include "walk.hpp"

#include <Kokkos_Core.hpp>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <variant>

// A kernel is a struct of pointers and numbers, without padding, that has a `label`.

namespace fusestep::detail {

template <class Space>
using IndexPolicy = Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>;

template <InstructionSet instruction_set, class Kernel>
KOKKOS_FORCEINLINE_FUNCTION void walk_items(const Kernel& shared, Range items, int thread) {
  static_assert(IsWalk<CpuWalk<instruction_set>>);
  const Kernel kernel = shared;  // NOLINT(performance-*): a local copy cannot alias the arrays
  for (std::int64_t item = items.begin; item < items.end; ++item) {
    kernel(CpuWalk<instruction_set>{thread}, item);
  }
}

// `flatten` compiles the whole kernel again inside each of these, for its instruction set.

template <class Kernel>
__attribute__((flatten)) void walk_with_baseline(const Kernel& kernel, Range items, int thread) {
  walk_items<InstructionSet::baseline>(kernel, items, thread);
}

#if FUSESTEP_X86
template <class Kernel>
__attribute__((target(FUSESTEP_AVX2_FEATURES),
               flatten)) void walk_with_avx2(const Kernel& kernel, Range items, int thread) {
  walk_items<InstructionSet::avx2>(kernel, items, thread);
}

template <class Kernel>
__attribute__((target(FUSESTEP_AVX512_FEATURES), flatten)) void walk_with_avx512(
    const Kernel& kernel, Range items, int thread) {
  walk_items<InstructionSet::avx512>(kernel, items, thread);
}
#endif

/// Gives each thread one run of items, the same at every step, so that its pages stay near it.
template <class Kernel>
struct ThreadWalker {
  Kernel kernel;
  const Chunk* chunks;  // the items, if their cost differs
  std::int64_t items;
  int threads;
  InstructionSet instruction_set;

  void operator()(std::int64_t index) const {
    const auto thread = static_cast<int>(index);
    const Range share = chunks == nullptr ? Range{.end = items}.part(thread, threads)
                                          : share_of_chunks(chunks, items, thread, threads);
#if FUSESTEP_X86
    if (instruction_set == InstructionSet::avx512) return walk_with_avx512(kernel, share, thread);
    if (instruction_set == InstructionSet::avx2) return walk_with_avx2(kernel, share, thread);
#endif
    walk_with_baseline(kernel, share, thread);
  }
};

template <class Kernel, int strip, int sharing, StreamKinds kinds>
struct TeamWalker {
  Kernel kernel;

  template <class Team>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Team& team) const {
    static_assert(IsWalk<GpuWalk<Team, strip, sharing, kinds>>);
    kernel(GpuWalk<Team, strip, sharing, kinds>(team), team.league_rank());
  }
};

// NOLINTNEXTLINE(cert-dcl59-cpp,misc-anonymous-namespace-in-header): one for each source file
namespace {

struct FirstKernel {
  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {}
};

[[maybe_unused]] const bool has_first_launch =
    backend::has_device && add_first_launch([](const backend::Space& space) {
      Kokkos::parallel_for("FuseStep::Device::first_launch",
                           IndexPolicy<backend::Space>(space, 0, 1), FirstKernel{});
    });

}  // namespace

/// Calls `enqueue(space, label)` for the device's execution space.
template <class Kernel, class Enqueue>
void submit(const Device& device, const Kernel& kernel, const Enqueue& enqueue) {
  // From 1,800 bytes, Kokkos copies a kernel to a SYCL device before the launch, and waits.
  static_assert(sizeof(Kernel) <= 1600 && std::is_trivially_copyable_v<Kernel>);
  static const std::string label = Kernel::label;
  const auto run = [enqueue](const Execution& execution) {
    std::visit([&](const auto& space) { enqueue(space, label); }, execution.impl_instance());
  };
  if (!device.is_host()) make_first_launches(device);
  const Tuning& tuning = device.tuning();
  if (tuning.observer) {
    tuning.observer(label, std::as_bytes(std::span(&kernel, 1)),
                    [run, execution = device.execution()] { run(execution); });
    if (tuning.is_capturing && tuning.is_capturing()) return;
  }
  run(device.execution());
}

/// Runs a little work on the calling thread, since waking the others would take longer. It
/// declines, and returns false, on a device, under a profiler, which sees only what Kokkos
/// launches, and with a thread pool, which may still be running the previous kernel.
template <class Space, class Kernel>
bool run_on_calling_thread(std::int64_t count, const Kernel& kernel) {
  if constexpr (std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace> && !FUSESTEP_THREAD_POOL) {
    if (Kokkos::Tools::profileLibraryLoaded()) return false;
    for (std::int64_t index = 0; index < count; ++index) kernel(index);
    return true;
  } else {
    return false;
  }
}

/// Runs `kernel(index)` for each index below `count`.
template <class Kernel>
void launch_each(const Device& device, std::int64_t count, const Kernel& kernel) {
  if (count == 0) return;
  submit(device, kernel, [=]<class Space>(const Space& space, const std::string& label) {
    constexpr std::int64_t few = 32;
    if (count <= few && run_on_calling_thread<Space>(count, kernel)) return;
    // Without this hint, a kernel of 512 bytes or more goes through constant memory and waits.
    namespace hints = Kokkos::Experimental;
    Kokkos::parallel_for(label,
                         hints::require(IndexPolicy<Space>(space, 0, count),
                                        hints::WorkItemProperty::HintLightWeight),
                         kernel);
  });
}

/// How a kernel's teams run on a GPU.
template <int strip_length = gpu_access_bytes / sizeof(float), int span_length = strip_length,
          int resident = 1, StreamKinds stream_kinds = StreamKinds::any>
struct TeamShape {
  static constexpr int strip = strip_length;
  static constexpr int span = span_length;
  /// Teams that must fit on a multiprocessor at once. Four leave each thread 64 registers.
  static constexpr int resident_teams = resident;
  static constexpr StreamKinds kinds = stream_kinds;
};

template <class Shape, class Space, class Kernel>
void launch_teams(const Space& space, const std::string& label, std::int64_t items, int team_size,
                  const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= 256);  // with its policy it stays under 512 bytes
  // On the host, vector lanes are iterations of one thread's loop and cannot exchange values. So
  // one thread holds the whole span there.
  constexpr bool is_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
  constexpr int sharing = is_host ? 1 : Shape::span / Shape::strip;
  Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<gpu_lanes, Shape::resident_teams>> teams(
      space, static_cast<int>(items), team_size / sharing, sharing);
  teams.set_scratch_size(0, Kokkos::PerTeam(gpu_scratch_bytes));
  const auto launch = [&] {
    Kokkos::parallel_for(label, teams,
                         TeamWalker<Kernel, Shape::span / sharing, sharing, Shape::kinds>{kernel});
  };
  backend::launch_teams(space, std::cref(launch));
}

/// Runs `kernel(walk, item)` for each item below `items`: by a team on a GPU, by a thread on a CPU.
template <class Shape = TeamShape<>, class Kernel>
void launch_walk(const Device& device, std::int64_t items, const Kernel& kernel,
                 const Chunk* chunks = nullptr, std::int64_t most_threads = INT_MAX) {
  if (items == 0) return;
  const int team_size = device.is_host() ? device.tuning().gpu_walk_team : gpu_lanes;
  const InstructionSet instruction_set = device.tuning().instruction_set;
  if (device.stays_on_thread()) {
    return ThreadWalker<Kernel>{kernel, chunks, items, 1, instruction_set}(0);
  }
  submit(device, kernel, [=]<class Space>(const Space& space, const std::string& label) {
    if constexpr (std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>) {
      if (team_size == 0) {
        const auto threads =
            static_cast<int>(std::min<std::int64_t>({space.concurrency(), items, most_threads}));
        const ThreadWalker<Kernel> walker{kernel, chunks, items, threads, instruction_set};
        if (threads == 1 && run_on_calling_thread<Space>(1, walker)) return;
        Kokkos::parallel_for(label, IndexPolicy<Space>(space, 0, threads), walker);
        return;
      }
    }
    launch_teams<Shape>(space, label, items, team_size, kernel);
  });
}

}  // namespace fusestep::detail
