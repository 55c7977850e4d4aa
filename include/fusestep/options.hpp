// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <cstdint>
#include <optional>

namespace fusestep {

/// Keeps small 16-bit gradients from underflowing. You multiply your loss by Report::loss_scale,
/// and the optimizer divides the gradients by it.
struct LossScaling {
  double initial = 65536;        ///< the scale at the start
  bool dynamic = true;           ///< false keeps the scale constant
  double growth = 2;             ///< the factor that raises the scale; at least 1
  double backoff = 0.5;          ///< the factor that lowers it after an overflow; in (0, 1]
  std::int64_t interval = 2000;  ///< the scale grows after this many steps without overflow
  std::int64_t hysteresis = 1;   ///< it falls after this many overflows since it last grew
  double floor = 0x1p-24;        ///< it never falls below this
};

/// Sums the gradients of several calls to `step` into one update. Those calls are called a window.
struct Accumulation {
  std::int64_t calls = 1;         ///< the number of calls in a window
  bool mean = false;              ///< divide the sum by the number of calls the window held
  bool in_gradient_type = false;  ///< keep the sum of 16-bit gradients in 16 bits, not fp32
};

/// The settings of a whole optimizer. With `clip_norm`, `loss_scaling` or `skip_non_finite`, a step
/// first measures the gradients, and is skipped if any of them is infinite or NaN. After 50 such
/// skips in a row, the next step throws.
struct Options {
  /// Scales the gradients down if the 2-norm of all of them, after unscaling, exceeds this. It must
  /// be above 0.
  std::optional<double> clip_norm{};
  std::optional<LossScaling> loss_scaling{};
  bool skip_non_finite = false;
  Accumulation accumulation{};
  std::uint64_t seed = 0;  ///< for stochastic rounding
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
  bool last_in_window = false;  ///< end the accumulation window with this call's gradients
  /// Your own loss scale, in place of Options::loss_scaling: one float or double that the execution
  /// space can read. The step is then skipped if a gradient is not finite. It may change within a
  /// window.
  AnyView loss_scale{};
  /// Your own overflow flag: one float, double or int32 that the execution space can read. If it is
  /// not 0, the step is skipped.
  AnyView overflow{};
  /// Fills Report::tensor_norms, unless this call leaves an accumulation window open. The first
  /// such call allocates memory.
  bool tensor_norms = false;
  /// Zeroes the gradients after using them, which usually needs no extra pass over memory. Given to
  /// `measure`, it takes effect in `apply`.
  bool zero_grad = false;
};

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

// For Sharding.

/// How the ranks' gradients of the same tensor are combined.
enum class Reduction : std::uint8_t {
  mean,
  sum,
  already_reduced  ///< you have combined them: every rank holds the same gradient
};

/// How data travels between ranks.
enum class Transport : std::uint8_t {
  automatic,  ///< `nccl` for ranks that each have a GPU, if the build has it; otherwise `tree`
  nccl,       ///< the collectives of NCCL or RCCL
  tree        ///< messages along a tree: within each node first, then among the nodes
};

}  // namespace fusestep
