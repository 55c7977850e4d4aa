// SPDX-License-Identifier: Apache-2.0
#include "step/passes.hpp"

#include "kernels/kernels.hpp"
#include "state/sharing.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

void sweep(const Device& device, const Tables& tables, const Batch& batch, const PassKind& kind,
           const PassContext& context) {
  if (kind.pass.sums_lines) {
    context.lines->sweep(*context.state, tables, batch, kind);
  } else if (kind.pass.weight == Access::write && context.norms != nullptr) {
    context.norms->sweep(device, tables, batch, kind);
  } else {
    kind.apply(device, tables, batch);
  }
  if (!has_sums(kind.pass)) return;
  launch_sum_members(device, tables, batch);
  if (context.state != nullptr) add_over_ranks(*context.state, batch.totals);
}

}  // namespace

void run_passes(const Device& device, const Tables& tables, const Batch& batch,
                const PassContext& context) {
  const std::span<const PassKind> passes = batch.form->passes;
  const auto reads_gradient = [](const PassKind& kind) {
    return kind.is_sweep() && kind.pass.reads_gradient;
  };
  auto readers_left = std::ranges::count_if(passes, reads_gradient);
  if (readers_left == 0 && tables.zeroes_gradients != 0)
    launch_zero_gradients(device, tables, batch.chunks);
  Tables own = tables;
  for (const PassKind& kind : passes) {
    own.zeroes_gradients =
        reads_gradient(kind) && --readers_left == 0 ? tables.zeroes_gradients : 0;
    if (kind.is_sweep()) {
      sweep(device, own, batch, kind, context);
    } else if (kind.apply != nullptr) {
      kind.apply(device, own, batch);
    } else if (kind.is_on_matrices && context.matrices != nullptr) {
      batch.form->matrices->run(device, batch.arithmetic, *context.matrices);
    }
    if (kind.finish != nullptr) kind.finish(device, own, batch);
  }
}

}  // namespace fusestep::detail
