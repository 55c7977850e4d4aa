// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <cstdint>
#include <optional>

namespace fusestep {

// begin generated in_cpp.declarations: LossScaling Accumulation Options StepOptions
/// Keeps small 16-bit gradients from underflowing. You multiply your loss by the report's
/// `loss_scale`, and the optimizer divides the gradients by it.
struct LossScaling {
  /// The loss scale at the start.
  double initial = 65536;
  /// Turn it off to keep the scale constant.
  bool dynamic = true;
  /// The factor that raises the scale. It is at least 1.
  double growth = 2;
  /// The factor that lowers the scale after an overflow, in (0, 1].
  double backoff = 0.5;
  /// The scale grows after this many steps without overflow.
  std::int64_t interval = 2000;
  /// The scale falls after this many overflows since it last grew.
  std::int64_t hysteresis = 1;
  /// The scale never falls below this. The default is 2^-24.
  double floor = 5.960464477539063e-8;
};

/// Sums the gradients of several calls to `step` into one update. Those calls are called a window.
struct Accumulation {
  /// The number of calls in a window.
  std::int64_t calls = 1;
  /// Divides the sum by the number of calls that the window held.
  bool mean = false;
  /// Keeps the sum of 16-bit gradients in 16 bits, not fp32. It cannot change in a live optimizer.
  bool in_gradient_type = false;
};

/// The settings of a whole optimizer. With `clip_norm`, `loss_scaling` or `skip_non_finite`, a step
/// first measures the gradients, and is skipped if any of them is infinite or NaN. After 50 such
/// skips in a row, the next step fails.
struct Options {
  /// Scales the gradients down if the 2-norm of all of them, after unscaling, exceeds this.
  std::optional<double> clip_norm{};
  std::optional<LossScaling> loss_scaling{};
  bool skip_non_finite = false;
  Accumulation accumulation{};
  /// For stochastic rounding.
  std::uint64_t seed = 0;
  /// Clipping multiplies by `clip_norm / (norm + clip_eps)`. PyTorch's formula has 1e-6.
  double clip_eps = 0;
};

/// The options of one call to `step`, `measure` or `close_window`.
struct StepOptions {
  /// Runs the step on this instance of the optimizer's execution space. If the previous step ran on
  /// another instance, this step waits for that one, whose stream must still exist.
  std::optional<Execution> execution{};
  /// A finite factor on the gradients, applied before clipping. With accumulation, the value given
  /// to the window's last call applies to the whole sum.
  double gradient_multiplier = 1;
  /// Ends the accumulation window with this call's gradients.
  bool last_in_window = false;
  /// Your own loss scale, in place of the option `loss_scaling`: one float or double that the step
  /// can read where it runs. The step is then skipped if a gradient is not finite. It may change
  /// within a window.
  AnyView loss_scale{};
  /// Your own overflow flag: one float, double or int32 that the step can read where it runs. If it
  /// is not 0, the step is skipped.
  AnyView overflow{};
  /// Takes the norms of each tensor, unless this call leaves an accumulation window open. The first
  /// such call allocates memory.
  bool tensor_norms = false;
  /// Zeroes the gradients after using them, which usually needs no extra pass over memory. Given to
  /// `measure`, it takes effect in `apply`.
  bool zero_grad = false;
  /// The loss at the present weights. L-BFGS and Broyden need it, and other rules ignore it.
  std::optional<double> loss{};
};

// end generated

/// Options for Optimizer::set_next_step. They mean what those of StepOptions do, and apply to the
/// next call only, in addition to that call's own.
struct NextStepOptions {
  double gradient_multiplier = 1;
  bool last_in_window = false;
};

/// Your decisions between `measure` and `apply`. They are ignored in a call that leaves an
/// accumulation window open.
struct ApplyOptions {
  /// Clip by this norm rather than the measured one. Infinity or NaN counts as an overflow.
  std::optional<double> gradient_norm{};
  bool veto = false;  ///< skip the step; the loss scale changes only if there is an overflow too
};

// begin generated in_cpp.declarations: Reduction Transport
/// How the ranks' gradients of the same tensor are combined.
enum class Reduction : std::uint8_t {
  mean,
  sum,
  /// You have combined them: every rank holds the same gradient.
  already_reduced,
};

/// How data travels between ranks.
enum class Transport : std::uint8_t {
  /// `nccl` for ranks that each have a GPU, if that is on offer; otherwise `tree`.
  automatic,
  /// The collectives of NCCL or RCCL.
  nccl,
  /// Messages along a tree: within each node first, then among the nodes.
  tree,
};

// end generated

}  // namespace fusestep
