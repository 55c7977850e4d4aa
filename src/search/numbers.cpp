// SPDX-License-Identifier: Apache-2.0
#include "search/numbers.hpp"

namespace fusestep::detail {

Fields search_fields() {
  static constexpr Field fields[] = {
      FUSESTEP_SETTING(SearchNumbers, evaluations, limits::count),
      FUSESTEP_SETTING(SearchNumbers, iterations, limits::count),
      FUSESTEP_SETTING(SearchNumbers, holds_trial, limits::flag),
      FUSESTEP_SETTING(SearchNumbers, starts_anew, limits::flag),
      FUSESTEP_SETTING(SearchNumbers, line.length, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.low.length, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.low.change, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.low.slope, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.high.length, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.high.change, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.high.slope, limits::any),
      FUSESTEP_SETTING(SearchNumbers, line.trials, limits::count),
      FUSESTEP_SETTING(SearchNumbers, folded_loss, limits::any),
      FUSESTEP_SETTING(SearchNumbers, loss, limits::any),
      FUSESTEP_SETTING(SearchNumbers, gradient_norm, limits::any),
      FUSESTEP_SETTING(SearchNumbers, low_loss, limits::any),
      FUSESTEP_SETTING(SearchNumbers, low_gradient_norm, limits::any),
      FUSESTEP_SETTING(SearchNumbers, accepted_slot, limits::flag),
      FUSESTEP_SETTING(SearchNumbers, evaluations_before, limits::count),
      FUSESTEP_SETTING(SearchNumbers, failures, limits::count),
      FUSESTEP_SETTING(SearchNumbers, idle_evaluations, limits::count),
      FUSESTEP_SETTING(SearchNumbers, pauses, limits::count),
      FUSESTEP_SETTING(SearchNumbers, latest_step, limits::any),
      FUSESTEP_SETTING(SearchNumbers, longest_step, limits::any),
      FUSESTEP_SETTING(SearchNumbers, least_loss, limits::any),
      FUSESTEP_SETTING(SearchNumbers, least_gradient_norm, limits::any),
      FUSESTEP_SETTING(SearchNumbers, first_gradient_norm, limits::any),
      FUSESTEP_SETTING(SearchNumbers, sensitivity, limits::any),
      FUSESTEP_SETTING(SearchNumbers, first_sensitivity, limits::any),
      FUSESTEP_SETTING(SearchNumbers, gradient_unit, limits::any),
      FUSESTEP_SETTING(SearchNumbers, step_unit, limits::any),
      FUSESTEP_SETTING(SearchNumbers, largest_gradient, limits::any),
      FUSESTEP_SETTING(SearchNumbers, largest_change, limits::any),
      FUSESTEP_SETTING(SearchNumbers, largest_direction, limits::any),
      FUSESTEP_SETTING(SearchNumbers, scale, limits::any),
      FUSESTEP_SETTING(SearchNumbers, pairs, limits::count),
      FUSESTEP_SETTING(SearchNumbers, oldest_slot, limits::count)};
  return fields;
}

}  // namespace fusestep::detail
