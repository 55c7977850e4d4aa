// SPDX-License-Identifier: Apache-2.0
#include "state/sharing.hpp"

#include "device/huge_pages.hpp"
#include "device/region.hpp"

#include <algorithm>
#include <ranges>

namespace fusestep::detail {
namespace {

Job weights_job(const OptimizerState& state, Job::Kind kind, const Pipeline::Buckets& buckets,
                std::size_t bucket, const Mark& after) {
  Job job{kind, bucket, state.buffers[buckets[bucket].front().set].weight_type};
  for (const Pipeline::Member& member : buckets[bucket]) {
    const BindingRecord& binding = state.list.bindings()[member.tensor];
    job.arrays.push_back({.data = binding.weight, .strides = binding.weight_strides});
  }
  job.after = after;
  return job;
}

void wait_for_ticket(const OptimizerState& state, JobQueue::Ticket ticket) {
  JobQueue& jobs = state.exchange->jobs();
  if (jobs.wait(state.device, ticket)) return;
  throw CommunicationError(jobs.failure().value_or(JobQueue::Failure{}).text);
}

/// By shard, the elements that each holder of a block owns.
std::vector<Range> ranges_of_holders(const OptimizerState& state, std::size_t tensor) {
  std::vector<Range> ranges(state.list.tensors()[tensor].holders()->ranks.size());
  for (const StateBuffers& buffers : state.buffers) {
    const auto found = std::ranges::find(buffers.tensors, tensor);
    if (found == buffers.tensors.end()) continue;
    for (const Part& part : buffers.parts[found - buffers.tensors.begin()]) {
      ranges[part.shard] = part.elements;
    }
  }
  return ranges;
}

}  // namespace

void prepare_callers_arrays(const OptimizerState& state, std::size_t first) {
  if (state.distribution().ranks == 1 || !state.device.is_host()) return;
  for (std::size_t index = first; index < state.list.tensors().size(); ++index) {
    const TensorEntry& tensor = state.list.tensors()[index];
    if (tensor.piece && tensor.holders() == nullptr) continue;  // it never travels
    const auto prepare = [&](void* data, const Strides* strides, DataType type) {
      if (data == nullptr || strides != nullptr) return;
      move_to_huge_pages(data, tensor.layout.size() * size_of(type));
    };
    const BindingRecord& binding = state.list.bindings()[index];
    prepare(binding.weight, binding.weight_strides, tensor.weight_type);
    prepare(binding.gradient, binding.gradient_strides, tensor.gradient_type);
  }
}

void start_sharing_weights(OptimizerState& state) {
  if (state.distribution().ranks == 1) return;
  FUSESTEP_REGION("share_weights");
  JobQueue& jobs = state.exchange->jobs();
  const Pipeline::Buckets& buckets = jobs.pipeline().buckets();
  const Mark after = mark_for_jobs(state);
  Overlap& overlap = state.overlap;
  // The layers whose gradients come last are the first that the next pass needs.
  for (const std::size_t bucket : std::views::reverse(overlap.order)) {
    overlap.all_weights =
        jobs.submit(weights_job(state, Job::Kind::gather, buckets, bucket, after));
    for (const Pipeline::Member& member : buckets[bucket]) {
      overlap.weights[member.tensor] = overlap.all_weights;
    }
  }
  jobs.flush();
}

void share_weights(OptimizerState& state) {
  if (!state.distribution().is_sharded) return;
  start_sharing_weights(state);
  wait_for_weights(state);
  state.device.wait("FuseStep::Optimizer::weights_shared");
}

void broadcast_weights(const OptimizerState& state) {
  if (state.distribution().ranks == 1 || !state.distribution().broadcasts_weights) return;
  JobQueue& jobs = state.exchange->jobs();
  const Pipeline::Buckets& buckets = jobs.pipeline().broadcast_buckets();
  const Mark after = mark_for_jobs(state);
  JobQueue::Ticket last = 0;
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    last = jobs.submit(weights_job(state, Job::Kind::broadcast, buckets, bucket, after));
  }
  wait_for_ticket(state, last);
}

void gather_state(const OptimizerState& state, std::size_t tensor, DataType type,
                  std::span<std::uint8_t> values) {
  const TensorEntry& entry = state.list.tensors()[tensor];
  if (!entry.piece) return state.channel().merge_bits(values);  // replicas are equal
  const Holders* holders = entry.holders();
  if (holders == nullptr) return;
  const std::vector<Range> ranges = ranges_of_holders(state, tensor);
  const int count = static_cast<int>(ranges.size());
  constexpr std::int64_t most = 1 << 24;
  for (int distance = 1; distance < count; ++distance) {
    const int to = (holders->place + distance) % count;
    const int from = (holders->place + count - distance) % count;
    const Range own = ranges[holders->place];
    for (std::int64_t k = 0; k * most < std::max(own.size(), ranges[from].size()); ++k) {
      const auto message = [&](int place, Range range) {
        const Range part = range.slice(k, most);
        return LinkMessage{holders->ranks[place], values.data() + part.begin * size_of(type),
                           part.size() * size_of(type)};
      };
      state.channel().send_and_receive(message(to, own), message(from, ranges[from]),
                                       Waiting::busy);
    }
  }
}

void add_over_ranks(const OptimizerState& state, Span<SumPair> sums) {
  if (!state.distribution().is_sharded) return;
  std::vector<SumPair> shares(static_cast<std::size_t>(sums.size));
  const std::int64_t bytes = sums.size * std::int64_t{sizeof(SumPair)};
  state.device.download(shares.data(), sums.data, bytes);
  state.channel().add(shares);
  state.device.upload(sums.data, shares.data(), bytes);
}

void wait_for_weights(const OptimizerState& state) {
  if (state.distribution().is_sharded) wait_for_ticket(state, state.overlap.all_weights);
}

void wait_for_weights(const OptimizerState& state, std::size_t tensor) {
  if (state.distribution().is_sharded) wait_for_ticket(state, state.overlap.weights[tensor]);
}

void wait_for_own_weights(const OptimizerState& state) {
  if (!state.distribution().overlaps) return;
  state.exchange->jobs().wait(state.device, state.overlap.all_weights);
}

}  // namespace fusestep::detail
