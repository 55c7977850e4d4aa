// SPDX-License-Identifier: Apache-2.0
#include "state/summands.hpp"

#include "exchange/run_kernels.hpp"
#include "state/optimizer_state.hpp"

namespace fusestep::detail {
namespace {

bool sums_apart(const OptimizerState& state) {
  return state.distribution().sums_calls_apart() && !state.window.folded.empty();
}

}  // namespace

Summands no_summands(const OptimizerState& state) {
  const Distribution& distribution = state.distribution();
  return {.has_windows = state.window.exists && !distribution.reduces_each_call,
          .contribution = {.factor = distribution.averages_gradients ? 1.0 / distribution.ranks : 1,
                           .onto_earlier_sum = !state.window.folded.empty() && !sums_apart(state)}};
}

Summands summands_before_call(const OptimizerState& state) {
  Summands summands = no_summands(state);
  if (summands.has_windows) summands.in_window = state.window.in_window;
  summands.has_call = true;
  return summands;
}

Summands present_summands(const OptimizerState& state, const std::vector<std::uint8_t>& has_own,
                          bool takes_gradients) {
  Summands summands = no_summands(state);
  if (summands.has_windows) summands.in_window = has_own;
  summands.has_call = takes_gradients && !summands.has_windows;
  return summands;
}

Job reduction_job(const OptimizerState& state, std::size_t bucket, const Summands& summands,
                  const Mark& after) {
  const auto& members = state.exchange->jobs().pipeline().buckets()[bucket];
  const StateBuffers& like = state.buffers[members.front().set];
  Job job{.kind = Job::Kind::reduce,
          .bucket = bucket,
          .type = summands.has_windows ? like.window_type : like.gradient_type,
          .contribution = summands.contribution,
          .addend_type = like.gradient_type,
          .after = after};
  if (like.holders && state.distribution().averages_gradients) {
    job.contribution.factor = 1 / static_cast<double>(like.holders->ranks.size());
  }
  for (const Pipeline::Member& member : members) {
    const StateBuffers& buffers = state.buffers[member.set];
    const BindingRecord& binding = state.list.bindings()[member.tensor];
    const Address gradient =
        summands.has_call && binding.has_gradient != 0
            ? Address{.data = binding.gradient, .strides = binding.gradient_strides}
            : Address{};
    if (summands.has_windows) {
      const bool counts = !summands.in_window.empty() && summands.in_window[member.tensor] != 0;
      job.arrays.push_back(counts ? Address{buffers.window_of(member.index)} : Address{});
      if (summands.has_call) job.addends.push_back(gradient);
    } else {
      job.arrays.push_back(gradient);
    }
    const Range owned = buffers.owned[member.index];
    const Numbers sums{(sums_apart(state) ? buffers.reduced_call : buffers.reduced).get(),
                       arithmetic_type(job.type)};
    job.sums.push_back(owned.empty()
                           ? Address{}
                           : Address{.data = sums.from(buffers.reduced_at[member.index]).data,
                                     .first = owned.begin});
  }
  return job;
}

void add_call_to_window(const OptimizerState& state) {
  if (!sums_apart(state)) return;
  for (const StateBuffers& buffers : state.buffers) {
    if (!state.reduces(buffers)) continue;
    launch_add(state.device, {buffers.reduced.get(), arithmetic_type(buffers.weight_type)},
               buffers.reduced_call.get(), buffers.reduced_at.back());
  }
}

}  // namespace fusestep::detail
