// SPDX-License-Identifier: Apache-2.0
#include "search/line_search.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fusestep::detail {
namespace {

using Point = LineSearch::Point;

constexpr double sufficient_decrease = 1e-4;
constexpr double curvature = 0.9;
constexpr std::int64_t most_trials = 20;

/// Where the cubic through two points has its minimum, as a share of the way from `a` to `b`. It
/// is NaN if there is none.
double cubic_minimum(const Point& a, const Point& b) {
  const double width = b.length - a.length;
  const double mean_slope = (b.change - a.change) / width;
  const double size = std::max({std::abs(a.slope), std::abs(b.slope), std::abs(mean_slope)});
  const double at_a = a.slope / size, at_b = b.slope / size;
  const double bend = at_a + at_b - 3 * (mean_slope / size);
  const double root = std::sqrt(bend * bend - at_a * at_b);
  return (root + bend - at_a) / (at_b - at_a + 2 * root);
}

/// The same for the parabola that leaves out the slope at `b`.
double parabola_minimum(const Point& a, const Point& b) {
  return a.slope / (2 * (a.slope - (b.change - a.change) / (b.length - a.length)));
}

double share_between(const Point& low, const Point& high) {
  if (std::isinf(high.change)) return 0.25;
  const double cubic = cubic_minimum(low, high);
  const double parabola = parabola_minimum(low, high);
  // A loss that rises faster than a cubic would make that one too timid in shortening the step.
  const bool blends = high.change > low.change && parabola < cubic;
  const double share = blends ? (cubic + parabola) / 2 : cubic;
  return std::isnan(share) ? 0.5 : std::clamp(share, low.length > 0 ? 0.1 : 0.01, 0.7);
}

/// Goes on to where the slope would reach zero.
double length_beyond(const Point& before, const Point& last) {
  const double width = last.length - before.length;
  constexpr double most = 30;
  const double widths = last.slope > before.slope ? last.slope / (before.slope - last.slope) : most;
  return last.length + width * std::clamp(widths, 1.0, most);
}

}  // namespace

LineSearch::Verdict LineSearch::judge(double change, double slope, double first_slope,
                                      double rounding) {
  if (first_slope == 0) return Verdict::give_up;  // the step is lost in the weights' rounding
  if (first_slope > 0) return step_back();        // bounds have cut off the part that descends
  if (std::abs(change) <= rounding) change = length * (first_slope + slope) / 2;
  if (low.length == 0) low.slope = first_slope;
  const Point trial{length, change, slope};
  const bool is_lower =
      change <= sufficient_decrease * length * first_slope && change <= low.change;
  if (is_lower && slope >= curvature * first_slope) return Verdict::accept;
  // A failure may have been chance, and the minimum may lie beyond it.
  if (is_lower && (std::isinf(high.change) || trials + 1 >= most_trials / 2))
    return Verdict::accept;

  const Point before = low;
  (is_lower ? low : high) = trial;
  length = high.length == 0 ? length_beyond(before, low)
                            : std::lerp(low.length, high.length, share_between(low, high));
  return ++trials < most_trials ? Verdict::try_again : Verdict::give_up;
}

LineSearch::Verdict LineSearch::step_back() {
  high = {.length = length, .change = std::numeric_limits<double>::infinity()};
  length = std::lerp(low.length, high.length, share_between(low, high));
  return ++trials < most_trials ? Verdict::try_again : Verdict::give_up;
}

}  // namespace fusestep::detail
