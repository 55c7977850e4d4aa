// SPDX-License-Identifier: Apache-2.0
#include "exchange/tree_pipeline.hpp"

#include "exchange/scheduled_job.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

namespace fusestep::detail {
namespace {

using Sets = std::span<const ShardedTensors* const>;

/// What all of an optimizer's pipelines share.
struct TreeTransport {
  Distribution distribution;
  std::shared_ptr<const RankGrid> grid;
  std::shared_ptr<Link> link;
  std::shared_ptr<Barrier> barrier;
  bool stages_on_host;
};

/// The replicated tensors of the sets from `first` on, in the order in which they were added.
std::vector<Pipeline::Member> members_of(Sets sets, std::size_t first) {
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

class TreePipeline final : public Pipeline {
 public:
  explicit TreePipeline(TreeTransport transport)
      : transport_(std::move(transport)),
        buffers_(static_cast<std::size_t>(transport_.link->slots())),
        jobs_(buffers_.size()) {}

  [[nodiscard]] std::unique_ptr<Pipeline> planned_for(const Device& device, Sets sets,
                                                      std::size_t first_new) const override {
    auto pipeline = std::make_unique<TreePipeline>(transport_);
    pipeline->buffers_ = buffers_;
    pipeline->plan(device, sets, first_new);
    return pipeline;
  }

  [[nodiscard]] bool has_room() const override { return open_jobs() < std::ssize(jobs_); }

  void start(const Device& device, const Job& job, const std::function<void()>& pause) override {
    if (transport_.barrier && job.kind == Job::Kind::reduce)
      transport_.barrier->pass(device, pause);
    const std::size_t slot = started_++ % jobs_.size();
    const std::size_t bucket =
        job.bucket + (job.kind == Job::Kind::broadcast ? buckets_.size() : 0);
    jobs_[slot].emplace(device,
                        ScheduledJob::Slot{*transport_.link, static_cast<int>(slot), buffers_[slot],
                                           transport_.stages_on_host, long_run_},
                        scheduled_[bucket], job);
    note_ends();
  }

  bool advance(const Device& device) override {
    bool has_moved = false;
    // Only one job advances per call, so that a freed slot gets its next job before another sum
    // runs.
    for (std::size_t number = ended_; number < started_ && !has_moved; ++number) {
      if (auto& job = jobs_[number % jobs_.size()]) has_moved = job->advance(device);
    }
    note_ends();
    return has_moved;
  }

  [[nodiscard]] std::int64_t open_jobs() const override {
    return static_cast<std::int64_t>(started_ - ended_);
  }

  void check_stream() override { transport_.link->check_stream(); }
  void give_up(const std::string& reason) override {
    transport_.link->give_up(reason);
    if (transport_.barrier) transport_.barrier->give_up(reason);
  }

 private:
  using Bytes = std::array<std::int64_t, JobBuffers::count>;

  void note_ends() {
    for (; ended_ < started_; ++ended_) {
      if (const auto& job = jobs_[ended_ % jobs_.size()]; job && !job->has_ended()) return;
    }
  }

  void plan(const Device& device, Sets sets, std::size_t first_new) {
    const Tuning& tuning = device.tuning();
    long_run_ = long_run_blocks * tuning.block;
    Bytes needed{};
    buckets_ = schedule_all(tuning, sets, members_of(sets, 0), false, needed);
    if (transport_.distribution.broadcasts_weights && transport_.distribution.ranks > 1) {
      broadcast_buckets_ = schedule_all(tuning, sets, members_of(sets, first_new), true, needed);
    }
    upload_runs(device);
    reserve_buffers(device, needed);
  }

  /// A broadcast is a gather in which the first rank owns every tensor.
  Buckets schedule_all(const Tuning& tuning, Sets sets, const std::vector<Member>& members,
                       bool broadcasts, Bytes& needed) {
    std::map<std::tuple<DataType, DataType, DataType, std::uintptr_t>, int> kinds;
    std::vector<Part> of_root;
    of_root.reserve(members.size());
    std::vector<BucketedTensor> tensors;
    std::int64_t elements = 0;
    bool has_doubles = false;
    for (const Member& member : members) {
      const ShardedTensors& set = *sets[member.set];
      const std::int64_t size = set.partition.size(member.index);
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
      elements += std::max(size, largest);
      has_doubles = has_doubles || set.weight_type == DataType::float64;
    }

    const std::int64_t most = largest_bucket_factor * tuning.bucket / (has_doubles ? 2 : 1);
    const std::int64_t capacity = bucket_capacity(elements, tuning.bucket, most);
    std::map<const Holders*, Scheduler> schedulers;
    Buckets buckets;
    for (const Bucket& bucket : form_buckets(tensors, capacity, tuning.block)) {
      const Holders* holders = sets[members[bucket.tensors.front()].set]->holders.get();
      const auto entry = schedulers.try_emplace(
          holders, holders != nullptr ? holders->grid : *transport_.grid,
          holders != nullptr ? holders->place : transport_.distribution.rank, tuning.block);
      BucketSchedule schedule = entry.first->second.schedule(bucket, std::ssize(buckets));
      if (holders != nullptr) schedule.translate_peers(holders->ranks);
      if (broadcasts || !transport_.distribution.reduces_gradients) schedule.drop_reduction();
      std::vector<Member>& listed = buckets.emplace_back();
      for (const std::int32_t tensor : bucket.tensors) listed.push_back(members[tensor]);
      note_needs(schedule, bucket.size, sets[listed.front().set]->weight_type, needed);
      scheduled_.push_back({.schedule = std::move(schedule)});
    }
    return buckets;
  }

  void note_needs(const BucketSchedule& schedule, std::int64_t size, DataType weights,
                  Bytes& needed) const {
    const std::int64_t element =
        size_of(schedule.reduce.empty() ? weights : arithmetic_type(weights));
    const auto need = [&](int buffer, std::int64_t elements) {
      needed.at(buffer) = std::max(needed.at(buffer), elements * element);
    };
    need(JobBuffers::partial_sums, schedule.partial_sums.size());
    if (transport_.distribution.ranks == 1) return;
    need(JobBuffers::packed, size);
    need(JobBuffers::incoming, schedule.incoming);
    if (!transport_.stages_on_host) return;
    need(JobBuffers::staged_out, size);
    need(JobBuffers::staged_in, std::max(size, schedule.incoming));
  }

  void upload_runs(const Device& device) {
    std::vector<Run> runs;
    std::size_t members = 0;
    for (const ScheduledBucket& bucket : scheduled_) {
      for (const auto& list : bucket.schedule.runs)
        runs.insert(runs.end(), list.begin(), list.end());
    }
    for (const Buckets* buckets : {&buckets_, &broadcast_buckets_}) {
      for (const auto& bucket : *buckets) members += bucket.size();
    }
    runs_ = {device, "FuseStep::Exchange::runs", runs};
    addresses_ = {device, "FuseStep::Exchange::addresses", ScheduledBucket::tables * members};

    const Run* next_run = runs_.data();
    Address* next_address = addresses_.data();
    for (std::size_t index = 0; index < scheduled_.size(); ++index) {
      ScheduledBucket& bucket = scheduled_[index];
      for (const auto& list : bucket.schedule.runs) {
        bucket.runs.push_back({std::exchange(next_run, next_run + list.size()), std::ssize(list)});
      }
      const std::size_t count = index < buckets_.size()
                                    ? buckets_[index].size()
                                    : broadcast_buckets_[index - buckets_.size()].size();
      for (auto& table : bucket.addresses) {
        table.on_device = std::exchange(next_address, next_address + count);
      }
    }
  }

  void reserve_buffers(const Device& device, const Bytes& needed) {
    constexpr std::array labels{"FuseStep::Exchange::packed", "FuseStep::Exchange::incoming",
                                "FuseStep::Exchange::partial_sums",
                                "FuseStep::Exchange::staging_out",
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

  TreeTransport transport_;
  std::int64_t long_run_ = 0;
  std::vector<ScheduledBucket> scheduled_;  // the buckets, and then those to broadcast
  DeviceArray<Run> runs_;
  DeviceArray<Address> addresses_;
  std::vector<JobBuffers> buffers_;  // by slot
  std::vector<std::optional<ScheduledJob>> jobs_;
  std::size_t started_ = 0;
  std::size_t ended_ = 0;
};

}  // namespace

std::unique_ptr<Pipeline> make_tree_pipeline(const Distribution& distribution,
                                             std::shared_ptr<const RankGrid> grid,
                                             std::shared_ptr<Link> link,
                                             std::shared_ptr<Barrier> barrier,
                                             bool stages_on_host) {
  return std::make_unique<TreePipeline>(TreeTransport{
      distribution, std::move(grid), std::move(link), std::move(barrier), stages_on_host});
}

}  // namespace fusestep::detail
