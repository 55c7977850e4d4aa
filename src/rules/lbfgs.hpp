// SPDX-License-Identifier: Apache-2.0
#pragma once

// L-BFGS with bounds. search/ has its arithmetic.

/* table
[struct.Lbfgs]
rule_name = "lbfgs"
doc = """The settings of L-BFGS, for a loss that is the same function at every step. Each step \
  needs the loss, and sets the next point of a line search."""
[struct.Lbfgs.fields]
history_size = { default = 10, doc = """The number of pairs of a step and its change of the \
  gradient that it keeps.""", limits = ["1", "500", "a count from 1 to 500"], fixed = true }
narrow_history = { default = false, fixed = true, doc = "Keeps the pairs of fp64 weights in fp32." }
tolerance = { default = 1e-8, limits = "up_to_one", doc = """The search has converged when the \
  projected gradient's norm has fallen to this share of the first, and the step to the square root \
  of this share of the longest.""" }
max_evaluations = { default = 0, limits = "count", doc = """The search stops after so many \
  evaluations of one objective. 0 sets no limit.""" }
*/

#include "../settings/declared.hpp"
#include "search_settings.hpp"

namespace fusestep::detail {

struct LbfgsRule : Declared<Lbfgs> {
  [[nodiscard]] SearchSettings search() const {
    return {.history = history_size,
            .is_narrow = narrow_history,
            .tolerance = tolerance,
            .max_evaluations = max_evaluations};
  }
};

}  // namespace fusestep::detail
