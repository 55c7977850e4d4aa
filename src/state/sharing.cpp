// SPDX-License-Identifier: Apache-2.0
#include "state/sharing.hpp"

#include "device/region.hpp"
#include "state/flat_buffers.hpp"

#include <algorithm>
#include <ranges>

namespace fusestep::detail {
namespace {

Job weights_job(const OptimizerState& state, Job::Kind kind, const Pipeline::Buckets& buckets,
                std::size_t bucket, const std::function<bool()>& may_start) {
  Job job{kind, bucket, state.buffers[buckets[bucket].front().set].weight_type};
  for (const Pipeline::Member& member : buckets[bucket]) {
    job.arrays.push_back(
        callers_address(state, member, state.list.bindings()[member.tensor].weight, job.type));
  }
  job.may_start = may_start;
  return job;
}

void wait_for_ticket(const OptimizerState& state, JobQueue::Ticket ticket) {
  JobQueue& jobs = state.exchange->jobs();
  if (jobs.wait(state.device, ticket)) return;
  throw CommunicationError(jobs.failure().value_or(JobQueue::Failure{}).text);
}

}  // namespace

Address callers_address(const OptimizerState& state, const Pipeline::Member& member, void* data,
                        DataType type) {
  const std::optional<FlatStorage>& storage = state.distribution().storage;
  const Partition& partition = state.buffers[member.set].partition;
  const std::int64_t size = partition.size(member.index);
  const auto* slot =
      storage && data != nullptr ? storage->impl_buffers().slot_at(data, size, type) : nullptr;
  // Matrices are not padded as their storage is.
  const std::int64_t room = partition.position(member.index + 1) - partition.position(member.index);
  return {.data = data, .reach = slot == nullptr ? size : std::min(slot->padded_size, room)};
}

void start_sharing_weights(OptimizerState& state) {
  if (state.distribution().ranks == 1) return;
  FUSESTEP_REGION("share_weights");
  JobQueue& jobs = state.exchange->jobs();
  const Pipeline::Buckets& buckets = jobs.pipeline().buckets();
  const std::function<bool()> may_start = mark_for_jobs(state);
  Overlap& overlap = state.overlap;
  // The layers whose gradients come last are the first that the next pass needs.
  for (const std::size_t bucket : std::views::reverse(overlap.order)) {
    overlap.all_weights =
        jobs.submit(weights_job(state, Job::Kind::gather, buckets, bucket, may_start));
    for (const Pipeline::Member& member : buckets[bucket]) {
      overlap.weights[member.tensor] = overlap.all_weights;
    }
  }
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
  const std::function<bool()> may_start = mark_for_jobs(state);
  JobQueue::Ticket last = 0;
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    last = jobs.submit(weights_job(state, Job::Kind::broadcast, buckets, bucket, may_start));
  }
  wait_for_ticket(state, last);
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
