// SPDX-License-Identifier: Apache-2.0
#include "exchange/pipeline.hpp"

#include "exchange/collective_job.hpp"
#include "exchange/tree_job.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace fusestep::detail {
namespace {

/// The replicated tensors of the sets from `first` on, in the order in which they were added.
std::vector<Pipeline::Member> members_of(Pipeline::Sets sets, std::size_t first) {
  std::vector<Pipeline::Member> members;
  for (std::size_t set = first; set < sets.size(); ++set) {
    if (!sets[set]->replicated) continue;
    for (std::size_t index = 0; const std::size_t tensor : sets[set]->tensors) {
      members.push_back({set, index++, tensor});
    }
  }
  std::ranges::sort(members, {}, &Pipeline::Member::tensor);
  return members;
}

std::vector<std::span<const Run>> run_lists_of(const PlannedBucket& bucket) {
  if (const auto* layout = std::get_if<SlotLayout>(&bucket.plan)) {
    return {layout->all, layout->held, layout->others};
  }
  const auto& lists = std::get<BucketItinerary>(bucket.plan).runs;
  return {lists.begin(), lists.end()};
}

}  // namespace

Pipeline::Pipeline(const Distribution& distribution, std::shared_ptr<const RankGrid> grid,
                   Route route)
    : distribution_(distribution),
      grid_(std::move(grid)),
      route_(std::move(route)),
      buffers_(static_cast<std::size_t>(route_.link->slots())),
      jobs_(buffers_.size()) {}

std::unique_ptr<Pipeline> Pipeline::planned_for(const Device& device, Sets sets,
                                                std::size_t first_new) const {
  const Tuning& tuning = device.tuning();
  auto next = std::make_unique<Pipeline>(distribution_, grid_, route_);
  next->buffers_ = buffers_;
  next->long_run_ = long_run_chunks * tuning.chunk_size;
  Bytes needed{};
  next->buckets_ = next->plan_buckets(tuning, sets, members_of(sets, 0), false, needed);
  if (distribution_.broadcasts_weights && distribution_.ranks > 1) {
    next->broadcast_buckets_ =
        next->plan_buckets(tuning, sets, members_of(sets, first_new), true, needed);
  }
  next->upload_runs(device);
  next->reserve_buffers(device, needed);
  return next;
}

void Pipeline::start(const Device& device, const Job& job, const std::function<void()>& pause) {
  if (route_.barrier && job.kind == Job::Kind::reduce) route_.barrier->pass(device, pause);
  const std::size_t slot = started_++ % jobs_.size();
  PlannedBucket& bucket =
      planned_[job.bucket + (job.kind == Job::Kind::broadcast ? buckets_.size() : 0)];
  if (route_.transfers && std::holds_alternative<SlotLayout>(bucket.plan)) {
    jobs_[slot] = std::make_unique<CollectiveJob>(device, *route_.transfers, link(), buffers_[slot],
                                                  bucket, job);
  } else {
    jobs_[slot] = std::make_unique<TreeJob>(
        device, TreeJob::Slot{link(), static_cast<int>(slot), route_.stages_on_host, long_run_},
        buffers_[slot], bucket, job);
    // A link on a stream matches messages by their order alone. How jobs take turns depends on when
    // they were submitted, which differs between ranks.
    while (link().follows_stream() && jobs_[slot]->advance(device)) {
    }
  }
  note_ends();
}

bool Pipeline::advance(const Device& device) {
  bool has_moved = false;
  // Only one job advances per call, so that a freed slot gets its next job before another sum runs.
  for (std::size_t number = ended_; number < started_ && !has_moved; ++number) {
    has_moved = jobs_[number % jobs_.size()]->advance(device);
  }
  note_ends();
  return has_moved;
}

void Pipeline::give_up(const std::string& reason) const {
  route_.link->give_up(reason);
  if (route_.barrier) route_.barrier->give_up(reason);
}

void Pipeline::note_ends() {
  while (ended_ < started_ && jobs_[ended_ % jobs_.size()]->has_ended()) ++ended_;
}

// A broadcast is a gather in which the first rank owns every tensor.
Pipeline::Buckets Pipeline::plan_buckets(const Tuning& tuning, Sets sets,
                                         const std::vector<Member>& members, bool broadcasts,
                                         Bytes& needed) {
  std::map<std::tuple<DataType, DataType, DataType, std::uintptr_t>, int> kinds;
  std::vector<Part> of_root;
  of_root.reserve(members.size());
  std::vector<BucketedTensor> tensors;
  std::int64_t elements = 0;
  bool has_doubles = false;
  for (const Member& member : members) {
    const ShardedTensors& set = *sets[member.set];
    const std::int64_t size = set.sizes[member.index];
    const auto types = std::tuple(set.weight_type, set.gradient_type, set.window_type,
                                  reinterpret_cast<std::uintptr_t>(set.holders.get()));
    const std::int64_t largest = set.holders ? set.largest_blocks[member.index] : 0;
    of_root.push_back({0, {0, size}});
    tensors.push_back({static_cast<std::int32_t>(tensors.size()),
                       kinds.try_emplace(types, std::ssize(kinds)).first->second,
                       broadcasts || set.has_single_owners,
                       broadcasts ? std::span<const Part>(&of_root.back(), 1)
                                  : std::span<const Part>(set.parts[member.index]),
                       largest});
    elements += set.holders ? largest : size;
    has_doubles = has_doubles || set.weight_type == DataType::float64;
  }

  const bool has_collectives = route_.transfers.has_value();
  const std::int64_t capacity = has_collectives
                                    ? collective_capacity(elements, tuning.bucket, has_doubles,
                                                          grid_->ranks() * tuning.chunk_size)
                                    : tree_capacity(elements, tuning.bucket, has_doubles);
  const bool reduces = !broadcasts && distribution_.reduces_gradients;
  std::map<const Holders*, TreePlanner> planners;
  const auto itinerary = [&](const Bucket& bucket, const Holders* holders, std::int64_t number) {
    const auto entry = planners.try_emplace(
        holders, holders != nullptr ? holders->grid : *grid_,
        holders != nullptr ? holders->place : distribution_.rank, tuning.chunk_size);
    BucketItinerary rounds = entry.first->second.itinerary(bucket, number);
    if (holders != nullptr) rounds.translate_peers(holders->ranks);
    if (!reduces) rounds.drop_reduction();
    return rounds;
  };
  Buckets buckets;
  for (const Bucket& bucket : form_buckets(tensors, capacity, tuning.chunk_size)) {
    const ShardedTensors& like = *sets[members[bucket.tensors.front()].set];
    // A collective takes in all ranks, so it cannot serve blocks that only some of them share.
    if (has_collectives && !like.holders) {
      planned_.push_back({.plan = lay_out_slots(bucket, *grid_, distribution_.rank)});
    } else {
      planned_.push_back({.plan = itinerary(bucket, like.holders.get(), std::ssize(buckets))});
    }
    std::ranges::transform(needed,
                           needs_of(planned_.back(), bucket.size, like.weight_type, reduces),
                           needed.begin(), std::ranges::max);
    std::vector<Member>& listed = buckets.emplace_back();
    for (const std::int32_t tensor : bucket.tensors) listed.push_back(members[tensor]);
  }
  return buckets;
}

Pipeline::Bytes Pipeline::needs_of(const PlannedBucket& bucket, std::int64_t size, DataType weights,
                                   bool reduces) const {
  const std::int64_t element = size_of(reduces ? arithmetic_type(weights) : weights);
  Bytes bytes{};
  if (const auto* layout = std::get_if<SlotLayout>(&bucket.plan)) {
    // Only a reduction that starts early packs windows, which may be wider than the weights.
    bytes[JobBuffers::packed] =
        layout->size * (distribution_.starts_early ? element : size_of(weights));
    bytes[JobBuffers::partial_sums] = reduces ? layout->size * element : 0;
    return bytes;
  }
  const auto& itinerary = std::get<BucketItinerary>(bucket.plan);
  bytes[JobBuffers::partial_sums] = itinerary.partial_sums.size() * element;
  if (distribution_.ranks == 1) return bytes;
  bytes[JobBuffers::packed] = size * element;
  bytes[JobBuffers::incoming] = itinerary.incoming * element;
  if (!route_.stages_on_host) return bytes;
  bytes[JobBuffers::staged_out] = size * element;
  bytes[JobBuffers::staged_in] = std::max(size, itinerary.incoming) * element;
  return bytes;
}

void Pipeline::upload_runs(const Device& device) {
  std::vector<Run> runs;
  std::size_t members = 0;
  for (const PlannedBucket& bucket : planned_) {
    for (const auto& list : run_lists_of(bucket)) runs.insert(runs.end(), list.begin(), list.end());
  }
  for (const Buckets* buckets : {&buckets_, &broadcast_buckets_}) {
    for (const auto& bucket : *buckets) members += bucket.size();
  }
  runs_ = {device, "FuseStep::Exchange::runs", runs};
  addresses_ = {device, "FuseStep::Exchange::addresses", PlannedBucket::tables * members};

  const Run* next_run = runs_.data();
  Address* next_address = addresses_.data();
  for (std::size_t index = 0; index < planned_.size(); ++index) {
    PlannedBucket& bucket = planned_[index];
    for (const auto& list : run_lists_of(bucket)) {
      const Range span =
          list.empty() ? Range{}
                       : Range{list.front().position, list.back().position + list.back().count};
      bucket.runs.push_back(
          {std::exchange(next_run, next_run + list.size()), std::ssize(list), span});
    }
    const std::size_t count = index < buckets_.size()
                                  ? buckets_[index].size()
                                  : broadcast_buckets_[index - buckets_.size()].size();
    for (auto& table : bucket.addresses) {
      table.on_device = std::exchange(next_address, next_address + count);
    }
  }
}

void Pipeline::reserve_buffers(const Device& device, const Bytes& needed) {
  constexpr std::array labels{"FuseStep::Exchange::packed", "FuseStep::Exchange::incoming",
                              "FuseStep::Exchange::partial_sums", "FuseStep::Exchange::staging_out",
                              "FuseStep::Exchange::staging_in"};
  for (JobBuffers& buffers : buffers_) {
    for (std::size_t k = 0; k < labels.size(); ++k) {
      if (needed.at(k) <= buffers.bytes.at(k)) continue;
      buffers.memory.at(k) = k >= JobBuffers::staged_out
                                 ? Device::allocate_pinned(labels.at(k), needed.at(k))
                                 : device.allocate(labels.at(k), needed.at(k));
      buffers.bytes.at(k) = needed.at(k);
    }
  }
}

}  // namespace fusestep::detail
