// SPDX-License-Identifier: Apache-2.0
// Checks of what the caller has given, which only a run's first steps need.

#include "kernels/chunk_kernel.hpp"
#include "kernels/chunk_weights.hpp"
#include "kernels/digest.hpp"
#include "kernels/kernels.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

struct DigestsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::digests";
  Tables tables;
  std::uint64_t* digests;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    const CellLimits* limits = tables.tensors[chunk.tensor].limits;
    std::uint64_t* own = digests + digests_per_tensor * chunk.tensor;
    add_digest(walk, tables.visible_weights(chunk), chunk, {}, own);
    FUSESTEP_NO_UNROLL
    for (int k = 0; k < 3 && limits != nullptr; ++k) {
      const StridedNumbers& array = k < 2 ? limits->bounds[k] : limits->step_factor;
      if (array.exists()) add_digest(walk, array.from(chunk.begin), chunk, {}, own + 1 + k);
    }
  }
};

struct FindCrossedBounds {
  static constexpr const char* label = "FuseStep::Optimizer::check_bounds";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    const CellLimits* limits = tables.tensors[chunk.tensor].limits;
    if (limits == nullptr || limits->are_crossed == nullptr) return;
    walk.strips(chunk.count, [&](int offset, int n) {
      alignas(64) Real scratch[2][Walk::strip];
      const Real* lower = limits->bounds[0].load<Walk>(chunk.begin + offset, n, scratch[0]);
      const Real* upper = limits->bounds[1].load<Walk>(chunk.begin + offset, n, scratch[1]);
      Real* crossed = scratch[0];
      Walk::each(n, [&](int i) { crossed[i] = lower[i] > upper[i] ? 1 : 0; });
      if (can_freeze(limits))
        limits->without_frozen<Walk>(crossed, chunk.begin + offset, n, crossed);
      if (holds_anywhere<Walk>(n, [&](int i) { return crossed[i] != 0; }))
        raise_flag(limits->are_crossed);
    });
  }
};

struct WatchGradients {
  static constexpr const char* label = "FuseStep::Optimizer::watch_gradients";
  double tiny;

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    const Progress& progress = tables.progress[chunk.tensor];
    GradientWatch& watch = tables.control->watch;
    const StridedNumbers gradient = tables.gradient(chunk, progress.had_own_gradient);
    if (!progress.updates || !gradient.exists() || watch.steps_left == 0) return;
    const Call& call = tables.control->call;
    const double least = tiny / Kokkos::fabs(call.coarse_factor * call.fine_factor);
    const CellLimits* limits = tables.tensors[chunk.tensor].limits;
    walk.strips(chunk.count, [&](int offset, int n) {
      // Most runs are spared the rest of this pass by their first few numbers.
      if (Kokkos::atomic_load(&watch.has_large) != 0) return;
      alignas(64) Real scratch[Walk::strip];
      const Real* values = gradient.load<Walk>(offset, n, scratch);
      if (can_freeze(limits))
        values = limits->without_frozen<Walk>(values, chunk.begin + offset, n, scratch);
      if (holds_anywhere<Walk>(n, [&](int i) { return !(Kokkos::fabs(values[i]) < least); })) {
        raise_flag(&watch.has_large);
      }
      if (holds_anywhere<Walk>(n, [&](int i) { return values[i] != 0 && least < infinite; })) {
        raise_flag(&watch.has_nonzero);
      }
    });
  }

  static constexpr double infinite = Kokkos::Experimental::infinity_v<double>;
};

struct JudgeGradientsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::judge_gradients";
  Control* control;

  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {
    GradientWatch& watch = control->watch;
    if (!control->call.updates || watch.steps_left == 0) return;
    watch.steps_left = watch.has_large != 0 ? 0 : watch.steps_left - 1;
    if (watch.steps_left > 0) return;
    if (watch.has_large == 0 && watch.has_nonzero != 0)
      raise_flag(&control->alarms->has_tiny_gradients);
    raise_flag(&control->alarms->watch_has_ended);
  }
};

}  // namespace

void launch_digests(const Device& device, const Tables& tables, std::int64_t chunks,
                    std::uint64_t* digests) {
  launch_walk(device, chunks, DigestsKernel{tables, digests}, tables.chunks.data);
}

void launch_find_crossed_bounds(const Device& device, const Tables& tables, std::int64_t chunks) {
  launch_over_chunks(device, tables, {.end = chunks}, FindCrossedBounds{});
}

void launch_watch_gradients(const Device& device, const Tables& tables, std::int64_t chunks,
                            double tiny) {
  launch_over_chunks(device, tables, {.end = chunks}, WatchGradients{tiny});
}

void launch_judge_gradients(const Device& device, Control* control) {
  launch_each(device, 1, JudgeGradientsKernel{control});
}

}  // namespace fusestep::detail
