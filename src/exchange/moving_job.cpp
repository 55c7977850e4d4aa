// SPDX-License-Identifier: Apache-2.0
#include "exchange/moving_job.hpp"

#include <utility>

namespace fusestep::detail {
namespace {

void update_table(const Device& device, PlannedBucket::Table& table,
                  const std::vector<Address>& addresses) {
  if (addresses.empty() || addresses == table.on_host) return;
  table.on_host = addresses;
  device.store(table.on_device, addresses.data(),
               std::ssize(addresses) * std::int64_t{sizeof(Address)});
}

}  // namespace

MovingJob::MovingJob(const Device& device, const JobBuffers& buffers, PlannedBucket& bucket,
                     Job job)
    : bucket_(bucket), job_(std::move(job)), buffers_(buffers) {
  const bool reduces = job_.kind == Job::Kind::reduce;
  update_table(device, bucket.addresses[reduces ? PlannedBucket::terms : PlannedBucket::weights],
               job_.arrays);
  update_table(device, bucket.addresses[PlannedBucket::sums], job_.sums);
  update_table(device, bucket.addresses[PlannedBucket::addends], job_.addends);
  if (job_.addends.empty()) return;
  launch_pack_windows(device, bucket.runs.front(), arrays(PlannedBucket::terms, job_.type),
                      arrays(PlannedBucket::addends, job_.addend_type), buffer(JobBuffers::packed));
}

SumArguments MovingJob::sum_over(RunList runs, Range range) const {
  return {.runs = runs.runs,
          .incoming = buffer(JobBuffers::incoming),
          .begin = static_cast<std::int32_t>(range.begin),
          .end = static_cast<std::int32_t>(range.end),
          .run_count = static_cast<std::int32_t>(runs.count),
          .own_type = arithmetic_type(job_.type),
          .sum_type = arithmetic_type(job_.type)};
}

void MovingJob::take_gradients(SumArguments& sum) const {
  sum.own_type = job_.type;
  sum.own_factor = job_.contribution.factor;
  if (job_.addends.empty()) {
    sum.own_arrays = bucket_.addresses[PlannedBucket::terms].on_device;
  } else {
    sum.own_buffer = Numbers{buffer(JobBuffers::packed), job_.type}.from(sum.begin).data;
  }
}

void MovingJob::complete(SumArguments& sum) const {
  sum.target_arrays = bucket_.addresses[PlannedBucket::sums].on_device;
  sum.onto_target = job_.contribution.onto_earlier_sum;
}

}  // namespace fusestep::detail
