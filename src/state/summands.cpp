// SPDX-License-Identifier: Apache-2.0
#include "state/summands.hpp"

#include "exchange/packing_kernels.hpp"
#include "state/optimizer_state.hpp"
#include "state/sharing.hpp"

namespace fusestep::detail {
namespace {

bool sums_apart(const OptimizerState& state) {
  return state.distribution().sums_calls_apart() && !state.window.folded.empty();
}

Address window_address(const StateBuffers& buffers, std::size_t k) {
  const Partition& partition = buffers.partition;
  return {
      .data = Numbers{buffers.window.get(), buffers.window_type}.from(partition.position(k)).data,
      .reach = partition.position(k + 1) - partition.position(k)};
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
                  const std::function<bool()>& may_start) {
  const auto& members = state.exchange->jobs().pipeline().buckets()[bucket];
  const StateBuffers& like = state.buffers[members.front().set];
  Job job{.kind = Job::Kind::reduce,
          .bucket = bucket,
          .type = summands.has_windows ? like.window_type : like.gradient_type,
          .contribution = summands.contribution,
          .addend_type = like.gradient_type,
          .may_start = may_start};
  if (like.holders && state.distribution().averages_gradients) {
    job.contribution.factor = 1 / static_cast<double>(like.holders->ranks.size());
  }
  for (const Pipeline::Member& member : members) {
    const StateBuffers& buffers = state.buffers[member.set];
    const BindingRecord& binding = state.list.bindings()[member.tensor];
    const Address gradient = summands.has_call && binding.has_gradient != 0
                                 ? callers_address(state, member, binding.gradient,
                                                   binding.gradient_strides, like.gradient_type)
                                 : Address{};
    if (summands.has_windows) {
      const bool counts = !summands.in_window.empty() && summands.in_window[member.tensor] != 0;
      job.arrays.push_back(counts ? window_address(buffers, member.index) : Address{});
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
    launch_add_terms(
        state.device,
        {.data = buffers.reduced_call.get(),
         .type = static_cast<std::int32_t>(arithmetic_type(buffers.weight_type))},
        {.sum = buffers.reduced.get(), .range = {0, buffers.reduced_at.back()}, .adds = 1});
  }
}

}  // namespace fusestep::detail
