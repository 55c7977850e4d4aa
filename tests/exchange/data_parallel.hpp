// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/ranks.hpp"
#include "support/twin.hpp"

#include <string>
#include <vector>

namespace fusestep::test {

/// Each way to lay out the state and move the data that this number of ranks allows.
std::vector<Sharding> all_layouts(Reduction reduction = Reduction::mean);
std::string describe(const Sharding& sharding);

/// The gradients of every rank. Each rank draws them all, so it can work out the right result
/// alone.
using RankGradients = std::vector<Gradients>;

/// Their sum does not cancel, not even together with `window`.
RankGradients random_rank_gradients(Random& random, const Problem& problem, double size = 1,
                                    double absence = 0, const Gradients& window = {});
/// The sums over all ranks and over the calls of the open window.
Gradients open_window(const Twin& twin, Reduction reduction = Reduction::mean);
/// Reduces the ranks' gradients in double. An absent gradient counts as zero, unless it is absent
/// on all ranks.
Gradients reduced(const RankGradients& gradients, Reduction reduction);

/// Steps the library with this rank's gradients and the reference with the reduced ones. They must
/// agree, and the ranks must hold the same weights and report.
Verdict step_on_all_ranks(Twin& twin, const RankGradients& gradients, Reduction reduction,
                          const Call& call = {});

}  // namespace fusestep::test
