// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>

namespace fusestep::detail {

/// Looks along one direction for a length that meets Wolfe's conditions. It sees only numbers, and
/// none of its constants has a unit.
struct LineSearch {
  struct Point {
    double length = 0;
    double change = 0;  ///< of the loss, from length 0; infinite where the evaluation failed
    double slope = 0;
  };

  enum class Verdict : std::uint8_t { accept, try_again, give_up };

  double length = 1;  ///< that is being tried
  Point low{};        ///< the best so far
  Point high{};       ///< one beyond the minimum; its length is 0 if there is none yet
  std::int64_t trials = 0;

  /// Takes the result at `length`, and sets the next length to try. Bounds bend the path, so
  /// `first_slope` is that of the chord to this trial. A change below `rounding` tells nothing.
  Verdict judge(double change, double slope, double first_slope, double rounding);
  /// For an evaluation that was not finite.
  Verdict step_back();
};

}  // namespace fusestep::detail
