// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fusestep {

/// What the latest call did.
enum class Outcome : std::uint8_t {
  none,          ///< no step yet
  applied,       ///< the weights were updated
  accumulating,  ///< the gradients joined an open window
  skipped,       ///< overflow or veto: no weight, moment, count or schedule moved
  measured       ///< `measure` was called and `apply` is due
};

/// One LAMB tensor's latest update.
struct TrustRatio {
  std::string tensor{};
  double weight_norm = 0;
  double update_norm = 0;
  double ratio = 1;
};

/// The 2-norms of one whole tensor in one step.
struct TensorNorms {
  std::string tensor{};
  double gradient = 0;  ///< unscaled, before clipping
  double weight = 0;    ///< before the update; of the master if there is one
  double update = 0;    ///< of the change in that weight
  /// Elements that have a gradient, but an 8-bit moment below the range that its neighbours set.
  std::int64_t lost_elements = 0;
};

struct Report {
  Outcome outcome = Outcome::none;
  bool applied = false;           ///< outcome == Outcome::applied
  std::int64_t steps = 0;         ///< applied so far
  std::int64_t skips = 0;         ///< skipped so far
  std::int64_t window_calls = 0;  ///< calls in the open window
  /// Of the latest closed window: unscaled, before clipping. 0 if it was not measured; the
  /// caller's own if `apply` was given one.
  double gradient_norm = 0;
  double loss_scale = 1;  ///< the optimizer's own, for the next loss
  bool loss_scale_at_floor = false;
  /// Of the latest closed window: the first tensor, in the order added, that was not finite.
  std::optional<std::string> non_finite_tensor{};
  std::vector<TrustRatio> trust_ratios{};
  /// For every tensor, in the order added, if the latest step was asked for them.
  std::vector<TensorNorms> tensor_norms{};
};

}  // namespace fusestep
