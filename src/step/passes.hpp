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
  bool skips_products = false;  ///< the host knows that no tensor of the batch is updated
};

/// Runs the passes of a batch's form in their order. It is collective, unless the form takes whole
/// matrices, each of which has one owner.
void run_passes(const Device& device, const Tables& tables, Batch batch,
                const PassContext& context = {});

}  // namespace fusestep::detail
