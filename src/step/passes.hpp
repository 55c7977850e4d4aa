// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/rule_kind.hpp"
#include "state/optimizer_state.hpp"
#include "step/line_summer.hpp"
#include "step/norm_recorder.hpp"

namespace fusestep::detail {

/// What the passes of a batch may need beside their own kernels.
struct PassContext {
  const OptimizerState* state = nullptr;  ///< null if no other rank and nothing below is involved
  const LineSummer* lines = nullptr;
  const NormRecorder* norms = nullptr;
  const MatrixBatch* matrices = nullptr;  ///< null if no tensor of the batch can be updated
};

/// Runs the passes of a batch's form in their order. It is collective if a pass has sums.
void run_passes(const Device& device, const Tables& tables, const Batch& batch,
                const PassContext& context = {});

}  // namespace fusestep::detail
