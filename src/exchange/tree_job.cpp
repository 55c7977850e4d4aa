// SPDX-License-Identifier: Apache-2.0
#include "exchange/tree_job.hpp"

#include <algorithm>
#include <utility>

namespace fusestep::detail {
namespace {

bool is_summed(Payload payload) {
  return payload == Payload::gradients || payload == Payload::partial_sums;
}

}  // namespace

TreeJob::TreeJob(const Device& device, const Slot& slot, const JobBuffers& buffers,
                 PlannedBucket& bucket, Job job)
    : MovingJob(device, buffers, bucket, std::move(job)),
      slot_(slot),
      itinerary_(std::get<BucketItinerary>(bucket.plan)),
      rounds_(job_.kind == Job::Kind::reduce ? itinerary_.reduce : itinerary_.gather) {
  if (!rounds_.empty()) start_round(device);
}

DataType TreeJob::type_of(Payload payload) const {
  const bool is_sum = payload == Payload::partial_sums || payload == Payload::sums;
  return is_sum ? arithmetic_type(job_.type) : job_.type;
}

int TreeJob::table_of(Payload payload) {
  if (payload == Payload::gradients) return PlannedBucket::terms;
  return payload == Payload::weights ? PlannedBucket::weights : PlannedBucket::sums;
}

void* TreeJob::in_place(Payload payload, const Run* run) const {
  const bool is_packed = payload == Payload::gradients && !job_.addends.empty();
  if (run == nullptr || slot_.stages_on_host || is_packed) return nullptr;
  const Address& address = bucket_.addresses.at(table_of(payload)).on_host[run->member];
  if (address.strides != nullptr) return nullptr;
  return Numbers{address.data, type_of(payload)}.from(run->begin - address.first).data;
}

void* TreeJob::partial_sums_at(std::int64_t position) const {
  return Numbers{buffer(JobBuffers::partial_sums), arithmetic_type(job_.type)}
      .from(position - itinerary_.partial_sums.begin)
      .data;
}

Numbers TreeJob::landing_of(const Message& message, bool on_host) const {
  const DataType type = type_of(message.payload);
  if (!is_summed(message.payload)) {
    return Numbers{buffer(on_host ? JobBuffers::staged_in : JobBuffers::packed), type}.from(
        message.range.begin);
  }
  return {buffer(on_host ? JobBuffers::staged_in : JobBuffers::incoming) +
              message.offset * size_of(arithmetic_type(type)),
          type};
}

void TreeJob::prepare_send(const Device& device, const Message& message, bool is_new_range) {
  const std::size_t list = rounds_.front().runs;
  const Payload payload = message.payload;
  const DataType type = type_of(payload);
  const Range range = message.range;
  const Numbers packed = payload == Payload::partial_sums
                             ? Numbers{partial_sums_at(range.begin), type}
                             : Numbers{buffer(JobBuffers::packed), type}.from(range.begin);
  const Numbers source = slot_.stages_on_host
                             ? Numbers{buffer(JobBuffers::staged_out), type}.from(range.begin)
                             : packed;
  bool uses_buffer = false;
  const auto send = [&](Range segment, const Run* run) {
    void* data = in_place(payload, run);
    uses_buffer = uses_buffer || data == nullptr;
    if (data == nullptr) data = source.from(segment.begin - range.begin).data;
    sends_.push_back({message.peer, data, segment.size() * size_of(type)});
  };
  for_each_segment(message, itinerary_.runs[list], slot_.long_run, send);
  if (!uses_buffer || !is_new_range) return;

  const bool is_packed =
      payload == Payload::partial_sums || (payload == Payload::gradients && !job_.addends.empty());
  if (!is_packed) {
    launch_pack_runs(device, bucket_.runs[list], arrays(table_of(payload), type), range,
                     slot_.stages_on_host ? no_long_runs : slot_.long_run,
                     buffer(JobBuffers::packed));
  }
  if (slot_.stages_on_host) device.download(source.data, packed.data, range.size() * size_of(type));
}

bool TreeJob::receives_in_place(const Summation& sum) const {
  return sum.is_final && !job_.contribution.onto_earlier_sum && !slot_.stages_on_host &&
         !sum.terms.empty() && sum.terms.front().payload == Payload::gradients &&
         job_.type == arithmetic_type(job_.type);
}

void TreeJob::prepare_receive(const Message& message) {
  const bool goes_to_sums = std::ranges::any_of(rounds_.front().sums, [&](const Summation& sum) {
    return receives_in_place(sum) && sum.terms.front().offset == message.offset;
  });
  const Numbers landing = landing_of(message, slot_.stages_on_host);
  const auto receive = [&](Range segment, const Run* run) {
    void* data = goes_to_sums                 ? in_place(Payload::sums, run)
                 : is_summed(message.payload) ? nullptr
                                              : in_place(message.payload, run);
    if (data == nullptr) data = landing.from(segment.begin - message.range.begin).data;
    receives_.push_back({message.peer, data, segment.size() * size_of(landing.type)});
  };
  for_each_segment(message, itinerary_.runs[rounds_.front().runs], slot_.long_run, receive);
}

void TreeJob::start_round(const Device& device) {
  const Round& round = rounds_.front();
  sends_.clear();
  receives_.clear();
  Range latest{};
  for (const Message& message : round.sends) {
    prepare_send(device, message, std::exchange(latest, message.range) != message.range);
  }
  for (const Message& message : round.receives) prepare_receive(message);
  if (sends_.empty() && receives_.empty()) return;
  if (!slot_.link.follows_stream()) device.wait("FuseStep::Exchange::before_mpi");
  slot_.link.start(slot_.index, device, sends_, receives_);
}

void TreeJob::add(const Device& device, const Summation& sum) const {
  const Contribution& contribution = job_.contribution;
  const DataType sum_type = arithmetic_type(job_.type);
  SumArguments arguments = sum_over(bucket_.runs[rounds_.front().runs], sum.range);
  if (sum.own == Summation::Own::partial_sums)
    arguments.own_buffer = partial_sums_at(sum.range.begin);
  if (sum.own == Summation::Own::gradients) take_gradients(arguments);
  if (sum.is_final) {
    complete(arguments);
    if (receives_in_place(sum)) arguments.long_run = slot_.long_run;
  } else {
    arguments.target_buffer = partial_sums_at(sum.range.begin);
  }
  for (const Message& term : sum.terms) {
    const double factor =
        contribution.factors ? (*contribution.factors)[term.peer] : contribution.factor;
    arguments.received[arguments.received_count++] = {
        .factor = term.payload == Payload::gradients ? factor : 1,
        .byte_offset = static_cast<std::int32_t>(term.offset * size_of(sum_type)),
        .type = static_cast<std::int32_t>(type_of(term.payload))};
  }
  launch_sum_runs(device, arguments);
}

void TreeJob::finish_round(const Device& device) const {
  const Round& round = rounds_.front();
  for (const Message& message : round.receives) {
    const Numbers landing = landing_of(message, false);
    if (slot_.stages_on_host) {
      device.start_upload(landing.data, landing_of(message, true).data,
                          message.range.size() * size_of(landing.type));
    }
    if (is_summed(message.payload)) continue;
    bool uses_buffer = false;
    for_each_segment(message, itinerary_.runs[round.runs], slot_.long_run,
                     [&](Range /*segment*/, const Run* run) {
                       uses_buffer = uses_buffer || in_place(message.payload, run) == nullptr;
                     });
    if (!uses_buffer) continue;
    launch_unpack_runs(device, bucket_.runs[round.runs],
                       arrays(table_of(message.payload), landing.type), message.range,
                       slot_.stages_on_host ? no_long_runs : slot_.long_run,
                       buffer(JobBuffers::packed));
  }
  for (const Summation& sum : round.sums) add(device, sum);
}

bool TreeJob::advance(const Device& device) {
  const bool has_messages = !sends_.empty() || !receives_.empty();
  if (has_ended() || (has_messages && !slot_.link.has_ended(slot_.index))) return false;
  finish_round(device);
  rounds_ = rounds_.subspan(1);
  if (!has_ended()) start_round(device);
  return true;
}

}  // namespace fusestep::detail
