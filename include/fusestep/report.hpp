// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace fusestep {

// begin generated in_cpp.declarations: Outcome StopReason
/// What the latest call to `step`, `measure`, `apply` or `close_window` did.
enum class Outcome : std::uint8_t {
  /// There has been no step yet.
  none,
  /// The weights were updated.
  applied,
  /// The gradients were added to an accumulation window that is still open.
  accumulating,
  /// An overflow or a veto left weights, moments and schedules unchanged.
  skipped,
  /// `measure` was called, and `apply` must follow.
  measured,
};

/// Why L-BFGS or Broyden has finished.
enum class StopReason : std::uint8_t {
  /// It has not.
  none,
  /// The projected gradient has fallen to the rule's `tolerance`, and the steps are short.
  converged,
  /// The rule's `max_evaluations` are used up.
  evaluation_limit,
  /// No lower loss could be found. The loss has reached its rounding or its noise, the gradient is
  /// not that of the loss, or the weights' sizes differ too much.
  stalled,
  /// The evaluations kept failing, with a loss or a gradient that was not finite.
  non_finite,
};

// end generated

/// The norms and the trust ratio of one LAMB tensor, in its latest update.
struct TrustRatio {
  std::string tensor{};
  double weight_norm = 0;
  double update_norm = 0;
  double ratio = 1;
};

/// The 2-norms of one whole tensor in one step.
struct TensorNorms {
  std::string tensor{};
  double gradient = 0;  ///< of the gradient, after unscaling and before clipping
  double weight = 0;    ///< of the weight before the update, or of its master if it has one
  double update = 0;    ///< of the change that the step made to that weight
  /// With 8-bit moments, the number of elements that have a gradient, but whose moment is too small
  /// to be stored beside its neighbours'. Such elements move slowly or not at all.
  std::int64_t lost_elements = 0;
};

/// What the latest step did, and the optimizer's running counts.
struct Report {
  Outcome outcome = Outcome::none;
  bool applied = false;           ///< whether `outcome` is Outcome::applied
  std::int64_t steps = 0;         ///< steps applied so far
  std::int64_t skips = 0;         ///< steps skipped so far
  std::int64_t window_calls = 0;  ///< calls so far in the open accumulation window
  /// The 2-norm of all gradients in the latest applied or skipped step, after unscaling and before
  /// clipping. It is 0 if that step did not measure it, and your own if you gave one to `apply`.
  double gradient_norm = 0;
  double loss_scale = 1;             ///< multiply the next loss by this, with Options::loss_scaling
  bool loss_scale_at_floor = false;  ///< the scale has fallen to LossScaling::floor
  /// The first tensor, in the order added, whose gradient was infinite or NaN in the latest applied
  /// or skipped step.
  std::optional<std::string> non_finite_tensor{};
  std::vector<TrustRatio> trust_ratios{};  ///< for the tensors that LAMB updates
  /// The norms of every tensor, in the order added, if the latest step had
  /// StepOptions::tensor_norms.
  std::vector<TensorNorms> tensor_norms{};

  // The rest is for L-BFGS and Broyden.

  bool finished = false;  ///< the weights hold the best point, and steps do nothing
  StopReason stop_reason = StopReason::none;
  /// The loss at the best point so far. It is infinite until one has been evaluated.
  double loss = std::numeric_limits<double>::infinity();
  /// The 2-norm of the gradient there, over the cells that no bound holds. Each cell's square
  /// counts as often as its `step_factor` says.
  double projected_gradient_norm = std::numeric_limits<double>::infinity();
  std::int64_t iterations = 0;   ///< line searches that have ended at a better point
  std::int64_t evaluations = 0;  ///< losses and gradients that it has been given
};

}  // namespace fusestep
