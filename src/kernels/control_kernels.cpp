// SPDX-License-Identifier: Apache-2.0
#include "device/launch.hpp"
#include "kernels/kernels.hpp"
#include "kernels/sum_tree.hpp"

#include <Kokkos_Core.hpp>

#include <cfloat>

namespace fusestep::detail {
namespace {

KOKKOS_INLINE_FUNCTION bool is_usable_scale(double scale) {
  return Kokkos::isfinite(scale) && scale > 0;
}

struct OpenKernel {
  static constexpr const char* label = "FuseStep::Optimizer::open";
  Control* control;
  CallArguments arguments;

  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {
    if (arguments.copy != nullptr) *arguments.copy = *control;
    Counters& counters = control->counters;
    Call& call = control->call;
    const Accumulation& accumulation = control->settings.accumulation;
    if (control->refuses_steps) {
      call = {.outcome = Outcome::skipped};
      return;
    }
    call.takes_gradients = arguments.takes_gradients != 0;
    call.closes_window = false;
    call.rescale = 1;
    if (call.takes_gradients) ++counters.window_calls;
    if (counters.window_calls == 0) return;

    const NextStep next = control->next;
    control->next = {};
    if (arguments.overflow.address != nullptr && arguments.overflow.value() != 0) {
      counters.window_overflow = true;
    }
    const bool has_own_scale = arguments.loss_scale.address != nullptr;
    const double own_scale = has_own_scale ? arguments.loss_scale.value() : counters.window_scale;
    if (is_usable_scale(own_scale)) {
      if (counters.window_scale > 0) call.rescale = own_scale / counters.window_scale;
      counters.window_scale = own_scale;
    } else if (has_own_scale) {
      counters.window_overflow = true;
    }
    call.closes_window =
        next.closes(accumulation, counters.window_calls, arguments.last_in_window != 0);
    call.outcome = call.closes_window ? Outcome::measured : Outcome::accumulating;
    call.takes_tensor_norms = call.closes_window && arguments.takes_tensor_norms != 0;
    if (!call.closes_window) return;

    const double scale = has_own_scale || own_scale > 0 ? own_scale : counters.loss_scale;
    const double calls = accumulation.mean ? static_cast<double>(counters.window_calls) : 1;
    call.loss_scale = scale;
    call.unscale = arguments.gradient_multiplier * next.gradient_multiplier / (scale * calls);
    call.gradient = {};
  }
};

struct TotalKernel {
  static constexpr const char* label = "FuseStep::Optimizer::total";
  Tables tables;
  SumTree tree;
  std::int64_t chunks;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t /*only*/) const {
    if (!tables.control->call.closes_window) return;
    tree.add_up(walk, tables, {.end = chunks},
                [&](const SumPair& total) { tables.control->call.gradient = total; });
  }
};

/// docs/steps.md gives the rule.
KOKKOS_INLINE_FUNCTION void move_loss_scale(const LossScaling& rule, bool overflow,
                                            Counters& counters) {
  if (overflow) {
    counters.clean_steps = 0;
    if (counters.overflows_left > 0) --counters.overflows_left;
    if (counters.overflows_left == 0 && counters.loss_scale > rule.floor) {
      counters.loss_scale = Kokkos::fmax(counters.loss_scale * rule.backoff, rule.floor);
    }
  } else if (++counters.clean_steps >= rule.interval) {
    counters.clean_steps = 0;
    counters.overflows_left = rule.hysteresis;
    if (counters.loss_scale * rule.growth <= FLT_MAX) counters.loss_scale *= rule.growth;
  }
}

/// For a step that was skipped without a veto. The caller's overflow flag alone is a veto too.
KOKKOS_INLINE_FUNCTION void count_futile_skip(Control& control) {
  const Call& call = control.call;
  Counters& counters = control.counters;
  if (Kokkos::isfinite(call.gradient_norm) && is_usable_scale(call.loss_scale) &&
      call.gradient.non_finite_tensor == SumPair::no_tensor) {
    return;
  }
  const bool will_fall = control.settings.scales_loss && control.settings.loss_scaling.dynamic &&
                         counters.overflows_left > 0;
  if (will_fall || call.loss_scale < counters.skipped_scale) counters.futile_skips = 0;
  counters.skipped_scale = is_usable_scale(call.loss_scale) ? call.loss_scale : 0;
  if (++counters.futile_skips < most_futile_skips) return;
  counters.futile_skips = 0;
  control.alarms->stalled_by = static_cast<std::int32_t>(call.gradient.non_finite_tensor);
}

struct DecideKernel {
  static constexpr const char* label = "FuseStep::Optimizer::decide";
  Control* control;
  DecisionArguments arguments;

  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {
    const StepSettings& settings = control->settings;
    Counters& counters = control->counters;
    Call& call = control->call;
    call.updates = false;
    if (!call.closes_window) return;

    const bool overflow = control->decide(arguments);
    counters.window_calls = 0;
    counters.window_overflow = false;
    counters.window_scale = 0;
    call.outcome = call.updates ? Outcome::applied : Outcome::skipped;
    ++(call.updates ? counters.steps : counters.skips);
    if (settings.scales_loss && settings.loss_scaling.dynamic && (overflow || call.updates)) {
      move_loss_scale(settings.loss_scaling, overflow, counters);
    }

    if (call.updates) {
      counters.futile_skips = 0;
      counters.skipped_scale = 0;
    } else if (arguments.veto == 0) {
      count_futile_skip(*control);
    }

    double factor = call.unscale;
    if (arguments.clips != 0) {
      factor *= Kokkos::fmin(1.0, settings.clip_norm / (call.gradient_norm + settings.clip_eps));
    }
    call.coarse_factor = Kokkos::fabs(factor) < 0x1p-100 ? 0x1p-64 : 1;
    call.fine_factor = factor / call.coarse_factor;
  }
};

struct OpenAndDecideKernel {
  static constexpr const char* label = "FuseStep::Optimizer::open_and_decide";
  OpenKernel open;
  DecideKernel decide;

  KOKKOS_FUNCTION void operator()(std::int64_t only) const {
    open(only);
    decide(only);
  }
};

struct SumMembersKernel {
  static constexpr const char* label = "FuseStep::Optimizer::sum_members";
  Tables tables;
  SumTree tree;
  std::int64_t first_member;
  Span<SumPair> totals;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const std::int32_t index = tables.members[first_member + item];
    const TensorRecord& tensor = tables.tensors[index];
    const bool counts = tables.progress[index].updates && tensor.counts_in_norms;
    tree.add_up(walk, tables, counts ? tensor.chunks() : Range{},
                [&](const SumPair& sums) { totals[item] = sums; });
  }
};

struct CopyLossScaleKernel {
  static constexpr const char* label = "FuseStep::Optimizer::copy_loss_scale";
  const Control* control;
  DeviceScalar target;

  KOKKOS_FUNCTION void operator()(std::int64_t /*only*/) const {
    target.set(control->counters.loss_scale);
  }
};

}  // namespace

void launch_open(const Device& device, Control* control, const CallArguments& arguments) {
  launch_each(device, 1, OpenKernel{control, arguments});
}

void launch_total(const Device& device, const Tables& tables, std::int64_t chunks,
                  bool own_gradients) {
  const SumTree tree = build_sum_tree(
      device, tables, own_gradients ? Sums::of_own_gradient : Sums::of_gradient, {.end = chunks});
  launch_walk(device, 1, TotalKernel{tables, tree, chunks});
}

void launch_decide(const Device& device, Control* control, const DecisionArguments& arguments) {
  launch_each(device, 1, DecideKernel{control, arguments});
}

void launch_open_and_decide(const Device& device, Control* control,
                            const CallArguments& arguments) {
  launch_each(device, 1, OpenAndDecideKernel{{control, arguments}, {control, {}}});
}

void launch_sum_members(const Device& device, const Tables& tables, const Batch& batch) {
  const SumTree tree =
      build_sum_tree(device, tables, Sums::of_rule, batch.chunks, batch.most_chunks);
  launch_walk(device, batch.members.size(),
              SumMembersKernel{tables, tree, batch.members.begin, batch.totals});
}

void launch_copy_loss_scale(const Device& device, const Control* control, DeviceScalar target) {
  launch_each(device, 1, CopyLossScaleKernel{control, target});
}

}  // namespace fusestep::detail
