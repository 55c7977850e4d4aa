// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "search/line_search.hpp"
#include "state/settings.hpp"

#include <cstdint>

namespace fusestep::detail {

/// The single numbers of a search. They are the same on all ranks.
struct SearchNumbers {
  std::int64_t evaluations = 0;
  std::int64_t iterations = 0;
  bool holds_trial = false;  ///< otherwise the weights are the best point
  /// The next evaluation is accepted whatever its loss, unless it is at a trial of the former
  /// objective.
  bool starts_anew = true;
  LineSearch line{};
  double folded_loss = 0;  ///< of the calls in the open window that came before a save

  // At the accepted point, and at LineSearch::low.
  double loss = infinity;
  double gradient_norm = infinity;
  double low_loss = infinity;
  double low_gradient_norm = infinity;
  std::int64_t accepted_slot = 0;

  // For stopping. All count from the objective's start.
  std::int64_t evaluations_before = 0;
  std::int64_t failures = 0;          ///< evaluations in a row
  std::int64_t idle_evaluations = 0;  ///< since the least loss or gradient has fallen
  std::int64_t pauses = 0;            ///< returns to the best point with no trial between them
  double latest_step = 0;             ///< its largest element
  double longest_step = 0;
  double least_loss = infinity;
  double least_gradient_norm = infinity;
  double first_gradient_norm = infinity;
  /// The largest product of a weight and its gradient, in which the weights' units cancel. It is
  /// measured only once the gradient is small enough.
  double sensitivity = infinity;
  double first_sensitivity = 0;  ///< or the largest fall of the loss, if that is more

  // Stored gradients and steps are multiples of these powers of two. So the problem's own units
  // change no bit of them, and fp32 has the range for them.
  double gradient_unit = 1;
  double step_unit = 1;
  // The largest elements lately, from which the next sums take their quanta.
  double largest_gradient = 0;
  double largest_change = 0;
  double largest_direction = 0;

  // The inverse Hessian starts as `scale` times the identity.
  double scale = 1;
  std::int64_t pairs = 0;
  std::int64_t oldest_slot = 0;
};

/// The numbers of `SearchNumbers`, by their names in a checkpoint.
Fields search_fields();

}  // namespace fusestep::detail
