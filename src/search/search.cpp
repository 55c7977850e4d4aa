// SPDX-License-Identifier: Apache-2.0
#include "search/search.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace fusestep::detail {
namespace {

/// Evaluations without progress, after which a search has stalled.
constexpr std::int64_t most_idle_evaluations = 40;
constexpr std::int64_t most_failures = 5;
constexpr std::int64_t most_pauses = 10;
/// A pair is kept if the cosine of its s and y is above this.
constexpr double least_cosine = 1e-10;
/// The first step moves no cell by more than these shares of the largest weight, and of the width
/// between the cell's bounds.
constexpr double first_share_of_weight = 0.25;
constexpr double first_share_of_width = 0.05;
/// How much a trial's elements may exceed the latest ones without a second sweep.
constexpr double headroom = 32;
/// The sensitivity may fall so much less than the gradient's norm, which alone should decide where
/// all weights share a unit.
constexpr double sensitivity_slack = 100;

SearchSettings settings_of(const TensorList& list) {
  return list.groups().front().search().value();
}

double rounding_of(const TensorList& list) {
  const bool is_single =
      std::ranges::count(list.tensors(), DataType::float32, &TensorEntry::weight_type) > 0;
  return is_single ? 8 * FLT_EPSILON : 64 * DBL_EPSILON;
}

}  // namespace

double Search::Given::whole(double reduced) const {
  const double loss = (folded_loss + reduced) * factor;
  return std::isfinite(loss) ? loss : infinity;
}

Search::Search(const OptimizerState& state, const TensorList& list,
               std::span<const TensorRecord> records)
    : history_(settings_of(list).history),
      rounding_(rounding_of(list)),
      inverse_hessian_(settings_of(list).is_dense ? make_broyden(state, list, records)
                                                  : make_lbfgs(history_)),
      sweeps_(state.device, history_) {}

bool Search::has_small_gradient(const OptimizerState& state) const {
  return numbers.first_gradient_norm < infinity &&
         numbers.gradient_norm <= settings_of(state.list).tolerance * numbers.first_gradient_norm;
}

StopReason Search::stop_reason(const OptimizerState& state) const {
  if (numbers.holds_trial) return StopReason::none;
  const SearchSettings settings = settings_of(state.list);
  const bool is_idle = numbers.idle_evaluations >= most_idle_evaluations;
  // After a steep start the gradient falls by any factor while the weights are still far away.
  const bool has_settled =
      is_idle || numbers.gradient_norm == 0 ||
      numbers.latest_step <= std::sqrt(settings.tolerance) * numbers.longest_step;
  // A field of small weights has a large gradient, which hides that of the other fields.
  const bool is_flat =
      numbers.sensitivity <= sensitivity_slack * settings.tolerance * numbers.first_sensitivity;
  if (has_small_gradient(state) && has_settled && is_flat) return StopReason::converged;
  if (numbers.failures >= most_failures && (numbers.starts_anew || is_idle))
    return StopReason::non_finite;
  if (is_idle) return StopReason::stalled;
  const bool is_used_up =
      settings.max_evaluations > 0 &&
      numbers.evaluations - numbers.evaluations_before >= settings.max_evaluations;
  return is_used_up ? StopReason::evaluation_limit : StopReason::none;
}

void Search::describe(const OptimizerState& state, Report& report) const {
  const bool has_lower = numbers.line.low.length > 0 && !numbers.starts_anew;
  report.stop_reason = stop_reason(state);
  report.finished = report.stop_reason != StopReason::none;
  report.loss = has_lower ? numbers.low_loss : numbers.loss;
  report.projected_gradient_norm = has_lower ? numbers.low_gradient_norm : numbers.gradient_norm;
  report.iterations = numbers.iterations;
  report.evaluations = numbers.evaluations;
}

void Search::step(const OptimizerState& state, double factor) {
  const Given given{{std::exchange(window_loss, 0), unit_of(std::abs(numbers.loss))},
                    std::exchange(numbers.folded_loss, 0),
                    factor};
  const bool resumes = !numbers.starts_anew && !numbers.holds_trial && resume(state, given);
  if (numbers.starts_anew) {
    if (!leave_trial(state)) take_start(state, given);
  } else if (!resumes) {
    take_trial(state, given);
  }
  ++numbers.evaluations;
  if (resumes) return;  // or a limit that is raised by one would never let it try a point

  const bool held_trial = std::exchange(numbers.holds_trial, false);
  const bool is_over = is_finished(state);
  numbers.holds_trial = held_trial;
  if (is_over) restore_best(state);
}

bool Search::resume(const OptimizerState& state, const Given& given) {
  const double loss = given.whole(Sweeps::reduce(state, given.own_loss));
  const double best = numbers.line.low.length > 0 ? numbers.low_loss : numbers.loss;
  if (loss < infinity && std::abs(loss - best) > 1e-5 * std::abs(best)) {
    change_objective();
    return false;
  }
  count_pause("restore_best", "leave at least two steps between its calls");
  numbers.holds_trial = true;
  move(state, numbers.line.length, false);
  return true;
}

bool Search::leave_trial(const OptimizerState& state) {
  if (!is_at_trial(state)) return false;
  count_pause("objective_changed", "call restore_best before it, and take two steps or more");
  return_to_best(state);
  return true;
}

void Search::count_pause(std::string_view call, std::string_view advice) {
  if (++numbers.pauses <= most_pauses) return;
  numbers.pauses = 0;
  throw Error("no new point was tried between the last " + to_text(most_pauses) + " calls of " +
              std::string(call) + "; " + std::string(advice));
}

void Search::take_start(const OptimizerState& state, Given given) {
  const Survey survey = sweeps_.survey(state, given.factor, given.own_loss);
  if (survey.largest[Surveyed::has_negative_factor] > 0)
    throw Error("a step_factor is negative or not finite, expected a finite number of at least 0");
  if (survey.largest[Surveyed::is_outside] > 0) return move(state, 0, true);

  const double largest = survey.largest[Surveyed::gradient];
  Evaluation evaluation;
  if (std::isfinite(given.whole(survey.loss)) && std::isfinite(largest)) {
    // The curvature of a loss of quite another size would be of no use.
    const double relative = largest / numbers.gradient_unit;
    if (relative > 0x1p40 || (relative < 0x1p-80 && largest > 0)) numbers.pairs = 0;
    if (numbers.pairs == 0) numbers.gradient_unit = unit_of(largest);
    given.own_loss.unit = unit_of(std::abs(survey.loss));
    evaluation = measure(state, given, largest / numbers.gradient_unit);
  }
  if (!evaluation.is_finite) {
    ++numbers.failures;
    return;
  }
  if (numbers.pairs == 0) choose_first_step(survey, evaluation);
  if (numbers.first_gradient_norm == infinity) {
    numbers.first_gradient_norm = norm_of(evaluation);
    numbers.first_sensitivity = survey.largest[Surveyed::sensitivity];
  }
  ++numbers.idle_evaluations;
  accept(state, given, evaluation);
}

// No absolute number would suit all units, so the first step comes from the sizes in the problem.
void Search::choose_first_step(const Survey& survey, const Evaluation& evaluation) {
  const double largest_move = survey.largest[Surveyed::move];
  if (largest_move == 0) return;
  // The first direction is minus `share` times the gradient, over its unit.
  const double unit = numbers.gradient_unit;
  double share = first_share_of_weight * survey.largest[Surveyed::weight] / (largest_move / unit);
  const double to_zero_loss = std::abs(evaluation.loss) / unit / evaluation.g_g;
  if (share <= 1e-30 * to_zero_loss) share = to_zero_loss;  // the weights are as good as zero
  if (share == 0)
    share = survey.largest[Surveyed::move_per_width] > 0 ? infinity : unit / largest_move;
  share = std::min(
      {share, first_share_of_width / (survey.largest[Surveyed::move_per_width] / unit), DBL_MAX});
  numbers.step_unit = unit_of(share);
  numbers.scale = share / numbers.step_unit;
  numbers.largest_direction = numbers.scale * evaluation.largest_gradient;
}

Evaluation Search::measure(const OptimizerState& state, const Given& given, double gradient_guess) {
  const SearchCall call{
      .gradient_factor = given.factor / numbers.gradient_unit,
      .step_unit = numbers.step_unit,
      .accepted_slot = numbers.accepted_slot,
      .spare = {.slot = inverse_hessian_->spare_slot(numbers),
                .step_top = top_of(headroom * numbers.line.length * numbers.largest_direction),
                .change_top = top_of(headroom * std::max(gradient_guess, numbers.largest_change))},
      .gradient_top = top_of(gradient_guess * (numbers.starts_anew ? 1 : headroom)),
      .accepted_top = top_of(numbers.largest_gradient),
      .is_trial = !numbers.starts_anew};
  Evaluation evaluation =
      sweeps_.measure(state, call, inverse_hessian_->pairs(numbers), given.own_loss);
  evaluation.loss = given.whole(evaluation.loss);
  evaluation.is_finite = evaluation.is_finite && evaluation.loss < infinity;
  return evaluation;
}

void Search::take_trial(const OptimizerState& state, const Given& given) {
  const Evaluation evaluation = measure(state, given, numbers.largest_gradient);
  ++numbers.idle_evaluations;
  numbers.pauses = 0;
  numbers.failures = evaluation.is_finite ? 0 : numbers.failures + 1;
  LineSearch& line = numbers.line;
  const double length = line.length;
  const double change = in_units(evaluation.loss - numbers.loss);
  LineSearch::Verdict verdict{};
  if (evaluation.is_finite && std::isfinite(change)) {
    numbers.largest_direction = evaluation.largest_step / length;
    verdict = line.judge(change, evaluation.products.back().s_g / length, evaluation.s_o / length,
                         rounding_ * in_units(std::abs(numbers.loss)));
  } else {
    verdict = line.step_back();
  }
  if (verdict == LineSearch::Verdict::accept) {
    ++numbers.iterations;
    return accept(state, given, evaluation);
  }
  if (line.low.length == length) {
    numbers.low_loss = evaluation.loss;
    numbers.low_gradient_norm = norm_of(evaluation);
  }
  if (verdict == LineSearch::Verdict::give_up) return give_up(state);
  move(state, line.length, false);
}

void Search::accept(const OptimizerState& state, const Given& given, const Evaluation& evaluation) {
  const Evaluation::Products& pair = evaluation.products.back();
  const bool keeps_pair =
      pair.y_y > 0 && pair.s_y > least_cosine * std::sqrt(evaluation.s_s) * std::sqrt(pair.y_y);
  const double fall = numbers.loss - evaluation.loss;
  const bool has_fallen = !numbers.starts_anew && fall > rounding_ * std::abs(numbers.loss);
  numbers.accepted_slot = 1 - numbers.accepted_slot;
  numbers.loss = evaluation.loss;
  numbers.gradient_norm = norm_of(evaluation);
  numbers.sensitivity = infinity;
  if (has_small_gradient(state)) {
    const Survey survey = sweeps_.survey(state, given.factor, given.own_loss);
    numbers.sensitivity = survey.largest[Surveyed::sensitivity];
  }
  if (has_fallen) numbers.first_sensitivity = std::max(numbers.first_sensitivity, fall);
  numbers.largest_gradient = evaluation.largest_gradient;
  numbers.largest_change = evaluation.largest_change;
  if (numbers.loss + rounding_ * std::abs(numbers.loss) < numbers.least_loss) {
    numbers.least_loss = numbers.loss;
    numbers.idle_evaluations = 0;
  }
  if (numbers.gradient_norm < 0.9 * numbers.least_gradient_norm) {
    numbers.least_gradient_norm = numbers.gradient_norm;
    numbers.idle_evaluations = 0;
  }
  if (!numbers.starts_anew) {
    numbers.largest_direction = evaluation.largest_step;
    numbers.latest_step = evaluation.largest_step * numbers.step_unit;
    numbers.longest_step = std::max(numbers.longest_step, numbers.latest_step);
    if (numbers.pairs == 0) numbers.scale *= numbers.line.length;
  }
  const double descent = inverse_hessian_->update(state, numbers, evaluation, keeps_pair);
  numbers.failures = 0;
  numbers.starts_anew = false;
  numbers.holds_trial = true;
  numbers.line = {};
  // Expect the loss to fall about as far as it just did (Nocedal and Wright, equation 3.60).
  if (has_fallen && descent > 0)
    numbers.line.length = std::min(1.0, 2.02 * in_units(fall) / descent);
  move(state, numbers.line.length, true);
}

void Search::give_up(const OptimizerState& state) {
  const bool has_gained = numbers.line.low.length > 0 &&
                          numbers.low_loss + rounding_ * std::abs(numbers.loss) < numbers.loss;
  if (has_gained) {
    restore_best(state);
    numbers.loss = numbers.low_loss;
    numbers.gradient_norm = numbers.low_gradient_norm;
    numbers.starts_anew = true;
  } else if (numbers.pairs > 0) {
    numbers.pairs = 0;
    numbers.line = {};
    numbers.largest_direction = numbers.scale * numbers.largest_gradient;
    move(state, numbers.line.length, false);
  } else {
    numbers.idle_evaluations = most_idle_evaluations;
  }
}

bool Search::restore_best(const OptimizerState& state) {
  if (!is_at_trial(state)) return false;
  return_to_best(state);
  return true;
}

bool Search::is_at_trial(const OptimizerState& state) {
  if (numbers.holds_trial && numbers.starts_anew) {
    const auto [call, pairs] = move_to(numbers.line.length);
    numbers.holds_trial = sweeps_.is_at(state, call, pairs);
  }
  return numbers.holds_trial;
}

void Search::return_to_best(const OptimizerState& state) {
  move(state, numbers.line.low.length, false);
  numbers.holds_trial = false;
}

std::pair<SearchCall, std::vector<Pair>> Search::move_to(double length) const {
  const InverseHessian::Direction direction =
      length > 0 ? inverse_hessian_->direction(numbers) : InverseHessian::Direction{};
  return {{.step_unit = numbers.step_unit,
           .accepted_slot = numbers.accepted_slot,
           .of_gradient = direction.of_gradient,
           .length = length},
          direction.pairs};
}

void Search::move(const OptimizerState& state, double length, bool accepts) {
  auto [call, pairs] = move_to(length);
  call.accepts = accepts;
  sweeps_.move(state, call, pairs);
}

double Search::in_units(double loss) const {
  return loss / numbers.gradient_unit / numbers.step_unit;
}

double Search::norm_of(const Evaluation& evaluation) const {
  return std::sqrt(evaluation.g_g) * numbers.gradient_unit;
}

void Search::change_objective() {
  numbers.starts_anew = true;
  numbers.latest_step = numbers.longest_step = 0;
  numbers.evaluations_before = numbers.evaluations;
  numbers.failures = numbers.idle_evaluations = 0;
  numbers.loss = numbers.least_loss = infinity;
  numbers.gradient_norm = numbers.least_gradient_norm = numbers.first_gradient_norm = infinity;
}

void Search::start_again() {
  change_objective();
  numbers.holds_trial = false;
  numbers.pairs = 0;
}

void Search::fold_loss(const OptimizerState& state) {
  const double sum =
      numbers.folded_loss + Sweeps::reduce(state, {window_loss, unit_of(std::abs(numbers.loss))});
  numbers.folded_loss = std::isfinite(sum) ? sum : infinity;
  window_loss = 0;
}

SearchNumbers Search::numbers_from(const NamedNumbers& named) const {
  for (const Field& field : search_fields()) {
    if (!named.contains(field.name)) throw Error("the search has no " + quote(field.name));
  }
  SearchNumbers found;
  import_fields("the search's ", search_fields(), named, &found);
  if (found.pairs > history_)
    throw Error("the search has " + to_text(found.pairs) + " pairs, expected at most " +
                to_text(history_));
  return found;
}

}  // namespace fusestep::detail
