// SPDX-License-Identifier: Apache-2.0
#include "exchange/collective_job.hpp"

#include <utility>

namespace fusestep::detail {

CollectiveJob::CollectiveJob(const Device& device, const Device& transfers, Link& link,
                             const JobBuffers& buffers, PlannedBucket& bucket, Job job)
    : MovingJob(device, buffers, bucket, std::move(job)),
      layout_(std::get<SlotLayout>(bucket.plan)) {
  pack(device);
  transfers.follow(device.mark_work());
  carry(transfers, link, reduces());
  // Each sum is formed once and then copied, so replicas agree to the bit.
  if (reduces() && layout_.shares_sums) carry(transfers, link, false);
  arrived_ = transfers.mark_work();
}

Numbers CollectiveJob::slots() const {
  if (reduces()) return {buffer(JobBuffers::partial_sums), arithmetic_type(job_.type)};
  return {buffer(JobBuffers::packed), job_.type};
}

void CollectiveJob::pack(const Device& device) const {
  if (!reduces()) {
    return launch_pack_runs(device, bucket_.runs[all], arrays(PlannedBucket::weights, job_.type),
                            layout_.own_slot, no_long_runs, slots().data);
  }
  SumArguments terms = sum_over(bucket_.runs[all], bucket_.runs[all].span);
  take_gradients(terms);
  terms.target_buffer = slots().from(terms.begin).data;
  launch_sum_runs(device, terms);
}

void CollectiveJob::carry(const Device& transfers, Link& link, bool sums) const {
  using enum Collective::Kind;
  const Numbers buffer = slots();
  if (layout_.uneven_slots.empty()) {
    link.enqueue(transfers, {sums ? reduce_scatter : all_gather, buffer.data,
                             layout_.own_slot.size(), buffer.type});
  }
  for (const auto& [rank, positions] : layout_.uneven_slots) {
    link.enqueue(transfers, {sums ? reduce : broadcast, buffer.from(positions.begin).data,
                             positions.size(), buffer.type, rank});
  }
}

bool CollectiveJob::advance(const Device& device) {
  if (std::exchange(has_ended_, true)) return false;
  device.follow(arrived_);
  if (reduces()) {
    SumArguments sums = sum_over(bucket_.runs[held], bucket_.runs[held].span);
    sums.own_buffer = slots().from(sums.begin).data;
    complete(sums);
    launch_sum_runs(device, sums);
  } else {
    // This rank's own shard is never written, so it stays whole if a collective is aborted.
    launch_unpack_runs(device, bucket_.runs[others], arrays(PlannedBucket::weights, job_.type),
                       bucket_.runs[others].span, no_long_runs, slots().data);
  }
  return true;
}

}  // namespace fusestep::detail
