// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <cstdint>
#include <optional>

namespace fusestep {

/// The caller multiplies its loss by the scale; the optimizer divides it out of the gradients.
struct LossScaling {
  double initial = 65536;
  bool dynamic = true;           ///< false keeps the scale where it is
  double growth = 2;             ///< at least 1
  double backoff = 0.5;          ///< in (0, 1]
  std::int64_t interval = 2000;  ///< clean steps in a row before a growth
  std::int64_t hysteresis = 1;   ///< overflows since the last growth before the scale backs off
  double floor = 0x1p-24;        ///< back-off stops here
};

/// Gradients of several calls to `step`, a window, make one update.
struct Accumulation {
  std::int64_t calls = 1;
  bool mean = false;              ///< divide the sum by the number of calls the window held
  bool in_gradient_type = false;  ///< keep the sum of 16-bit gradients in 16 bits, not fp32
};

/// With `clip_norm`, `loss_scaling` or `skip_non_finite`, a step first measures the gradients, and
/// is skipped if any is not finite.
struct Options {
  std::optional<double> clip_norm{};  ///< above 0; the norm is over all gradients, unscaled
  std::optional<LossScaling> loss_scaling{};
  bool skip_non_finite = false;
  Accumulation accumulation{};
  std::uint64_t seed = 0;  ///< for stochastic rounding
  /// Clipping multiplies by clip_norm / (norm + clip_eps). 0 suits gradients in physical units.
  double clip_eps = 1e-6;
};

struct StepOptions {
  /// Another instance of the optimizer's execution space. A change of instance from one step to the
  /// next waits for the former, whose stream must live until then.
  std::optional<Execution> execution{};
  /// A finite factor on the gradient, before clipping. In a window, the value given to the closing
  /// call applies to the whole sum.
  double gradient_multiplier = 1;
  bool last_in_window = false;  ///< close the window with this call's gradients
  /// The caller's own loss scale, in place of Options::loss_scaling: one float or double in memory
  /// the execution space reaches. It turns measuring on for this step.
  AnyView loss_scale{};
  /// The caller's own overflow flag: one float, double or int32 there. Not 0 skips the step.
  AnyView overflow{};
  /// Fills Report::tensor_norms, if this call closes a window. The first such call allocates.
  bool tensor_norms = false;
  /// As `Optimizer::zero_grad` after this call, or after the `apply` that follows a `measure`. It
  /// usually needs no pass of its own; docs/precision.md lists the exceptions.
  bool zero_grad = false;
};

/// These act on the next call alone, beside its own StepOptions.
struct NextStepOptions {
  double gradient_multiplier = 1;
  bool last_in_window = false;
};

/// The caller's say between `measure` and `apply`. It counts only in a call that closes a window.
struct ApplyOptions {
  /// Clip by this norm rather than the measured one. Infinity or NaN counts as an overflow.
  std::optional<double> gradient_norm{};
  bool veto = false;  ///< skip the step; the loss scale moves only if there is an overflow too
};

// For Sharding.

/// How the ranks' gradients of a replicated tensor become one.
enum class Reduction : std::uint8_t {
  mean,
  sum,
  already_reduced  ///< the caller has done it: every rank holds the same gradient
};

/// How data travels between ranks.
enum class Transport : std::uint8_t {
  pairwise,     ///< a message to each other rank in turn
  collectives,  ///< MPI's reduce-scatter, all-to-all and all-gather
  automatic,    ///< a tree that follows the machine: within each node first, then among nodes
  nccl          ///< that tree through NCCL or RCCL, in a build with one
};

}  // namespace fusestep
