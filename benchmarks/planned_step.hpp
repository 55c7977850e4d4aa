// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/tuning.hpp"
#include "plan/itinerary.hpp"

#include <cstdint>
#include <numeric>
#include <vector>

namespace bench {

/// The library's plan for a step of 16-bit tensors, on ranks that need not exist. The tests count
/// it and compare it with real runs, and the simulator replays it.
class PlannedStep {
 public:
  /// A message as the network sees it.
  struct Transfer {
    int peer;
    std::int64_t bytes;
  };
  struct Round {
    std::vector<Transfer> sends{};
    std::vector<Transfer> receives{};
  };
  /// One bucket's rounds in one direction.
  using Job = std::vector<Round>;
  struct Count {
    std::int64_t rounds = 0;
    std::int64_t messages = 0;
    std::int64_t bytes = 0;
  };
  struct Jobs {
    std::vector<Job> reduce{};
    std::vector<Job> gather{};

    /// Counts the rounds, and the messages and bytes that are sent.
    [[nodiscard]] Count count() const {
      Count count;
      for (const auto* direction : {&reduce, &gather}) {
        for (const Job& job : *direction) {
          count.rounds += std::ssize(job);
          for (const Round& round : job) {
            count.messages += std::ssize(round.sends);
            for (const Transfer& transfer : round.sends) count.bytes += transfer.bytes;
          }
        }
      }
      return count;
    }
  };

  /// With `single_owners`, the tensors go whole to the ranks in turn, as Muon's do.
  PlannedStep(const std::vector<std::int64_t>& sizes, const std::vector<int>& node_of_rank,
              int ranks_per_replica = 0, const fusestep::detail::Tuning& tuning = {},
              bool single_owners = false)
      : grid(node_of_rank, rows_of(node_of_rank.size(), ranks_per_replica)),
        block(tuning.chunk_size) {
    using namespace fusestep::detail;
    ShardLoads loads(grid.shards_by_key());
    std::vector<std::vector<Part>> parts(sizes.size());
    std::vector<BucketedTensor> tensors;
    for (std::int32_t k = 0; k < std::ssize(sizes); ++k) {
      parts[k] = single_owners ? std::vector<Part>{{k % grid.ranks(), {0, sizes[k]}}}
                               : loads.cut(sizes[k], block, 1);
      tensors.push_back({k, 0, single_owners, parts[k]});
    }
    const std::int64_t capacity =
        tree_capacity(std::reduce(sizes.begin(), sizes.end()), tuning.bucket, false);
    buckets = form_buckets(tensors, capacity, block);
  }

  /// Returns a rank's jobs in the order in which they start. Rounds without messages are left out.
  [[nodiscard]] Jobs jobs_of(int rank) const {
    const fusestep::detail::TreePlanner planner(grid, rank, block);
    Jobs jobs;
    for (std::int64_t number = 0; number < std::ssize(buckets); ++number) {
      const fusestep::detail::BucketItinerary itinerary =
          planner.itinerary(buckets[number], number);
      jobs.reduce.insert(jobs.reduce.begin(), job_of(itinerary, itinerary.reduce));
      jobs.gather.push_back(job_of(itinerary, itinerary.gather));
    }
    return jobs;
  }

  fusestep::detail::RankGrid grid;
  std::int64_t block;
  std::vector<fusestep::detail::Bucket> buckets;

 private:
  static std::vector<int> rows_of(std::size_t ranks, int length) {
    std::vector<int> rows(ranks);
    for (int rank = 0; int& row : rows) row = length == 0 ? 0 : rank++ / length;
    return rows;
  }

  [[nodiscard]] Job job_of(const fusestep::detail::BucketItinerary& itinerary,
                           const std::vector<fusestep::detail::Round>& rounds) const {
    using namespace fusestep::detail;
    Job job;
    for (const auto& round : rounds) {
      const auto transfers_of = [&](const std::vector<Message>& messages) {
        std::vector<Transfer> transfers;
        for (const Message& message : messages) {
          const bool is_sum =
              message.payload == Payload::partial_sums || message.payload == Payload::sums;
          for_each_segment(message, itinerary.runs[round.runs], long_run_chunks * block,
                           [&](Range segment, const Run* /*run*/) {
                             transfers.push_back({message.peer, segment.size() * (is_sum ? 4 : 2)});
                           });
        }
        return transfers;
      };
      if (round.sends.empty() && round.receives.empty()) continue;
      job.push_back({transfers_of(round.sends), transfers_of(round.receives)});
    }
    return job;
  }
};

/// Returns each rank's node. The nodes' sizes cycle through `sizes`.
inline std::vector<int> nodes_of(int ranks, const std::vector<int>& sizes) {
  std::vector<int> nodes;
  for (std::size_t node = 0; std::ssize(nodes) < ranks; ++node) {
    nodes.insert(nodes.end(), sizes[node % sizes.size()], static_cast<int>(node));
  }
  nodes.resize(ranks);
  return nodes;
}

}  // namespace bench
