// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/runtime.hpp"
#include "cpu_walk.hpp"
#include "device.hpp"
#include "first_launch.hpp"
#include "gpu_walk.hpp"
#include "submit.hpp"
#include "walk.hpp"

#include <Kokkos_Core.hpp>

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

template <class Kernel>
void each_item(const void* shared, Range items, int /*thread*/) {
  const Kernel& kernel = *static_cast<const Kernel*>(shared);
  for (std::int64_t item = items.begin; item < items.end; ++item) kernel(item);
}

template <InstructionSet instruction_set, class Kernel>
KOKKOS_FORCEINLINE_FUNCTION void walk_items(const void* shared, Range items, int thread) {
  static_assert(IsWalk<CpuWalk<instruction_set>>);
  // NOLINTNEXTLINE(performance-*): a local copy cannot alias the arrays
  const Kernel kernel = *static_cast<const Kernel*>(shared);
  for (std::int64_t item = items.begin; item < items.end; ++item) {
    kernel(CpuWalk<instruction_set>{thread}, item);
  }
}

// `flatten` compiles the whole kernel again inside each of these, for its instruction set.

template <class Kernel>
__attribute__((FUSESTEP_FLATTEN)) void walk_with_baseline(const void* kernel, Range items,
                                                          int thread) {
  walk_items<InstructionSet::baseline, Kernel>(kernel, items, thread);
}

#if FUSESTEP_X86
template <class Kernel>
__attribute__((target(FUSESTEP_AVX2_FEATURES),
               FUSESTEP_FLATTEN)) void walk_with_avx2(const void* kernel, Range items, int thread) {
  walk_items<InstructionSet::avx2, Kernel>(kernel, items, thread);
}

template <class Kernel>
__attribute__((target(FUSESTEP_AVX512_FEATURES), FUSESTEP_FLATTEN)) void walk_with_avx512(
    const void* kernel, Range items, int thread) {
  walk_items<InstructionSet::avx512, Kernel>(kernel, items, thread);
}
#endif

template <class Kernel>
Launch::OnThread walk_with([[maybe_unused]] InstructionSet instruction_set) {
#if FUSESTEP_X86
  if (instruction_set == InstructionSet::avx512) return &walk_with_avx512<Kernel>;
  if (instruction_set == InstructionSet::avx2) return &walk_with_avx2<Kernel>;
#endif
  return &walk_with_baseline<Kernel>;
}

template <class Kernel, int strip, int sharing, FeedKinds kinds>
struct TeamWalker {
  Kernel kernel;

  template <class Team>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Team& team) const {
    static_assert(IsWalk<GpuWalk<Team, strip, sharing, kinds>>);
    // A GPU's compiler would otherwise make a copy for the host too, which nothing calls.
    if constexpr (FUSESTEP_DEVICE_PASS != 0 || host_has_gpu_walk ||
                  backend::kind == backend::Kind::sycl) {
      kernel(GpuWalk<Team, strip, sharing, kinds>(team), team.league_rank());
    }
  }
};

// NOLINTNEXTLINE(cert-dcl59-cpp,misc-anonymous-namespace-in-header): one for each source file
namespace {

struct FirstKernel {
  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {}
};

template <class Space>
bool add_first_kernel() {
  if constexpr (backend::has_device) {
    return add_first_launch([](const Space& space) {
      Kokkos::parallel_for("FuseStep::Device::first_launch", IndexPolicy<Space>(space, 0, 1),
                           FirstKernel{});
    });
  } else {
    return false;
  }
}

[[maybe_unused]] const bool has_first_launch = add_first_kernel<backend::Space>();

}  // namespace

/// The kernel must outlive the result.
template <class Kernel>
Launch launch_of(const Kernel& kernel, std::int64_t items, Launch::OnThread on_thread) {
  // From 1,800 bytes, Kokkos copies a kernel to a SYCL device before the launch, and waits.
  static_assert(sizeof(Kernel) <= 1600 && std::is_trivially_copyable_v<Kernel>);
  static const std::string label = Kernel::label;
  return {&label, std::as_bytes(std::span(&kernel, 1)), items, on_thread};
}

template <class Kernel>
void enqueue_each(const Device& device, const Launch& launch) {
  const auto& space = std::get<backend::Space>(device.execution().impl_instance());
  // Without this hint, a kernel of 512 bytes or more goes through constant memory and waits.
  namespace hints = Kokkos::Experimental;
  Kokkos::parallel_for(*launch.label,
                       hints::require(IndexPolicy<backend::Space>(space, 0, launch.items),
                                      hints::WorkItemProperty::HintLightWeight),
                       *reinterpret_cast<const Kernel*>(launch.kernel.data()));
}

/// Runs `kernel(index)` for each index below `count`.
template <class Kernel>
void launch_each(const Device& device, std::int64_t count, const Kernel& kernel) {
  Launch launch = launch_of(kernel, count, &each_item<Kernel>);
  constexpr std::int64_t few = 32;  // waking other threads would take longer
  if (count <= few) launch.most_threads = 1;
  if constexpr (backend::has_device) {
    if (!device.is_host()) launch.enqueue = &enqueue_each<Kernel>;
  }
  submit(device, launch);
}

/// How a kernel's teams run on a GPU.
template <int strip_length = gpu_access_bytes / sizeof(float), int span_length = strip_length,
          int resident = 1, FeedKinds feed_kinds = FeedKinds::any>
struct TeamShape {
  static constexpr int strip = strip_length;
  static constexpr int span = span_length;
  /// Teams that must fit on a multiprocessor at once. Four leave each thread 64 registers.
  static constexpr int resident_teams = resident;
  static constexpr FeedKinds kinds = feed_kinds;
};

template <class Shape, class Space, class Kernel>
void enqueue_teams(const Device& device, const Launch& launch) {
  static_assert(sizeof(Kernel) <= 256);  // with its policy it stays under 512 bytes
  const Space& space = std::get<Space>(device.execution().impl_instance());
  // On the host, vector lanes are iterations of one thread's loop and cannot exchange values. So
  // one thread holds the whole span there.
  constexpr bool is_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
  constexpr int sharing = is_host ? 1 : Shape::span / Shape::strip;
  const int team_size = is_host ? device.tuning().gpu_walk_team : gpu_lanes;
  Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<gpu_lanes, Shape::resident_teams>> teams(
      space, static_cast<int>(launch.items), team_size / sharing, sharing);
  teams.set_scratch_size(0, Kokkos::PerTeam(gpu_scratch_bytes));
  const auto enqueue = [&] {
    Kokkos::parallel_for(*launch.label, teams,
                         TeamWalker<Kernel, Shape::span / sharing, sharing, Shape::kinds>{
                             *reinterpret_cast<const Kernel*>(launch.kernel.data())});
  };
  backend::launch_teams(space, std::cref(enqueue));
}

/// Runs `kernel(walk, item)` for each item below `items`: by a team on a GPU, by a thread on a CPU.
template <class Shape = TeamShape<>, class Kernel>
void launch_walk(const Device& device, std::int64_t items, const Kernel& kernel,
                 const Chunk* chunks = nullptr, std::int64_t most_threads = INT_MAX) {
  Launch launch = launch_of(kernel, items, walk_with<Kernel>(device.tuning().instruction_set));
  launch.chunks = chunks;
  launch.most_threads = most_threads;
  if constexpr (backend::has_device) {
    if (!device.is_host()) launch.enqueue = &enqueue_teams<Shape, backend::Space, Kernel>;
  }
  if constexpr (host_has_gpu_walk) {
    if (device.is_host() && !device.walks_as_cpu()) {
      launch.enqueue = &enqueue_teams<Shape, Kokkos::DefaultHostExecutionSpace, Kernel>;
    }
  }
  submit(device, launch);
}

}  // namespace fusestep::detail
