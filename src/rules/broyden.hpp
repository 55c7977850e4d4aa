// SPDX-License-Identifier: Apache-2.0
#pragma once

// Self-scaled Broyden (Urban, Stefanou and Pons, arXiv 2405.04230). search/ has its arithmetic.

/* table
[struct.Broyden]
rule_name = "broyden"
doc = """The settings of self-scaled Broyden, which searches as L-BFGS does but keeps a dense \
  inverse Hessian. For N weights that takes 4 N^2 bytes."""
[struct.Broyden.fields]
tolerance = { default = 1e-8, limits = "up_to_one", doc = """The search has converged when the \
  projected gradient's norm has fallen to this share of the first, and the step to the square root \
  of this share of the longest.""" }
max_evaluations = { default = 0, limits = "count", doc = """The search stops after so many \
  evaluations of one objective. 0 sets no limit.""" }
*/

#include "../settings/declared.hpp"
#include "search_settings.hpp"

namespace fusestep::detail {

struct BroydenRule : Declared<Broyden> {
  [[nodiscard]] SearchSettings search() const {
    return {.is_dense = true, .tolerance = tolerance, .max_evaluations = max_evaluations};
  }
};

}  // namespace fusestep::detail
