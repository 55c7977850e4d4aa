// SPDX-License-Identifier: Apache-2.0
#include "gpt2.hpp"
#include "planned_step.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

namespace fusestep::detail {
namespace {

using bench::nodes_of;
using bench::PlannedStep;

/// A bucket's member, and an index in it.
using Element = std::pair<std::int32_t, std::int64_t>;

/// A rank's term of the sum for one element. Terms differ by rank, so that a mix-up changes the
/// sum.
std::uint64_t term_of(int rank, Element element) {
  const std::uint64_t mixed = 0x9E3779B97F4A7C15 * static_cast<std::uint64_t>(rank + 1);
  return (mixed ^ mixed >> 29U) *
         static_cast<std::uint64_t>(1 + element.first + 64 * element.second);
}

/// Runs the itineraries of all ranks on integers. A send ends only once its receive has started, so
/// a itinerary that could deadlock does deadlock here.
class Network {
 public:
  struct Rank {
    BucketItinerary itinerary;
    std::map<Element, std::uint64_t> partial_sums{}, sums{}, weights{};
    std::size_t round = 0;
    std::int64_t open_messages = -1;  ///< -1 before the round starts
    std::map<std::int64_t, std::uint64_t> incoming{};
  };

  std::vector<Rank> ranks;

  /// Returns whether all ranks got through.
  bool run(std::vector<Round> BucketItinerary::* direction) {
    for (Rank& rank : ranks) rank.round = 0;
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int number = 0; number < std::ssize(ranks); ++number) {
        Rank& rank = ranks[number];
        const std::vector<Round>& rounds = rank.itinerary.*direction;
        if (rank.round == rounds.size() || rank.open_messages > 0) continue;
        has_moved = true;
        if (rank.open_messages < 0) {
          start(number, rounds[rank.round]);
        } else {
          add(number, rounds[rank.round++]);
          rank.open_messages = -1;
        }
      }
    }
    return std::ranges::all_of(
        ranks, [&](const Rank& rank) { return rank.round == (rank.itinerary.*direction).size(); });
  }

 private:
  struct Posted {
    Message message;
    std::vector<Element> elements;
  };
  struct Queues {
    std::deque<Posted> sends, receives;
  };

  [[nodiscard]] std::vector<Element> elements_of(int rank, const Round& round, Range range) const {
    std::vector<Element> elements;
    for (const Run& run : ranks[rank].itinerary.runs[round.runs]) {
      const Range part = range.within({run.position, run.position + run.count});
      for (std::int64_t at = part.begin; at < part.end; ++at) {
        elements.emplace_back(run.member, run.begin + at - run.position);
      }
    }
    return elements;
  }

  void start(int rank, const Round& round) {
    ranks[rank].open_messages = std::ssize(round.sends) + std::ssize(round.receives);
    for (const Message& message : round.sends) {
      queues_[{rank, message.peer}].sends.push_back(
          {message, elements_of(rank, round, message.range)});
      deliver(rank, message.peer);
    }
    for (const Message& message : round.receives) {
      queues_[{message.peer, rank}].receives.push_back(
          {message, elements_of(rank, round, message.range)});
      deliver(message.peer, rank);
    }
  }

  void deliver(int from, int to) {
    auto& [sends, receives] = queues_[{from, to}];
    if (sends.empty() || receives.empty()) return;
    const auto& [message, elements] = receives.front();
    if (sends.front().elements != elements || sends.front().message.payload != message.payload) {
      throw std::logic_error("a send and its receive differ");
    }
    for (std::int64_t offset = message.offset; const Element& element : elements) {
      Rank& source = ranks[from];
      Rank& target = ranks[to];
      switch (message.payload) {
        case Payload::gradients: target.incoming[offset++] = term_of(from, element); break;
        case Payload::partial_sums:
          target.incoming[offset++] = source.partial_sums.at(element);
          break;
        case Payload::sums: target.sums[element] = source.sums.at(element); break;
        case Payload::weights: target.weights[element] = source.weights.at(element); break;
      }
    }
    sends.pop_front();
    receives.pop_front();
    --ranks[from].open_messages;
    --ranks[to].open_messages;
  }

  void add(int number, const Round& round) {
    Rank& rank = ranks[number];
    for (const Summation& sum : round.sums) {
      if (std::ssize(sum.terms) > most_senders) throw std::logic_error("too many terms");
      for (std::int64_t index = 0; const Element& element : elements_of(number, round, sum.range)) {
        std::uint64_t total = 0;
        if (sum.own == Summation::Own::gradients) total = term_of(number, element);
        if (sum.own == Summation::Own::partial_sums) total = rank.partial_sums.at(element);
        for (const Message& term : sum.terms) total += rank.incoming.at(term.offset + index);
        (sum.is_final ? rank.sums : rank.partial_sums)[element] = total;
        ++index;
      }
    }
  }

  std::map<std::pair<int, int>, Queues> queues_;
};

/// Owners end with the sum of all ranks' terms, and all ranks with what the owners made of it.
bool delivers(const PlannedStep& plan, std::int64_t number) {
  const Bucket& bucket = plan.buckets[number];
  const RankGrid& grid = plan.grid;
  std::map<Element, std::uint64_t> expected;
  std::vector<std::map<Element, std::uint64_t>> owned(grid.ranks());
  for (const Bucket::Share& share : bucket.shares) {
    for (Element element{share.member, share.elements.begin}; element.second < share.elements.end;
         ++element.second) {
      std::uint64_t& sum = expected[element];
      for (int rank = 0; rank < grid.ranks(); ++rank) sum += term_of(rank, element);
      for (int replica = 0; replica < grid.replicas(); ++replica) {
        owned[bucket.has_single_owners ? share.shard : grid.rank_at(replica, share.shard)]
             [element] = sum;
      }
    }
  }

  Network network;
  for (int rank = 0; rank < grid.ranks(); ++rank) {
    network.ranks.push_back({TreePlanner(grid, rank, plan.block).itinerary(bucket, number)});
  }
  if (!network.run(&BucketItinerary::reduce)) return false;
  for (int rank = 0; rank < grid.ranks(); ++rank) {
    if (network.ranks[rank].sums != owned[rank]) return false;
    network.ranks[rank].weights = owned[rank];
  }
  return network.run(&BucketItinerary::gather) &&
         std::ranges::all_of(network.ranks,
                             [&](const Network::Rank& rank) { return rank.weights == expected; });
}

TEST_CASE("Itineraries sum every term once and share every weight, on any nodes") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    const int ranks = 1 + below(seed % 4 == 0 ? 150 : 30);
    const int largest_node = std::array{1, 3, 8, 20, 90}.at(below(5));
    std::vector<int> nodes =
        nodes_of(ranks, {largest_node, 1 + below(largest_node), 1 + below(largest_node)});
    if (below(3) == 0) std::ranges::shuffle(nodes, random);
    int row = below(2) == 0 ? ranks : 1 + below(ranks);
    while (ranks % row != 0) --row;
    const bool single_owners = below(4) == 0;

    const PlannedStep plan({1 + below(300), 1 + below(9), 0, 1 + below(40)}, nodes, row,
                           {.chunk_size = 2, .bucket = 200}, single_owners);
    for (std::int64_t number = 0; number < std::ssize(plan.buckets); ++number) {
      CAPTURE(seed, ranks, row, single_owners, number);
      CHECK(delivers(plan, number));
    }
  }
}

TEST_CASE("No rank sums more terms at once than the kernel takes") {
  std::size_t most = 0;
  for (int ranks = 2; ranks < 200; ++ranks) {
    std::vector<int> all(ranks);
    std::iota(all.begin(), all.end(), 0);
    const Topology topology(all, all);
    for (const int rank : all) {
      for (const Level& level : topology.levels_of(rank)) {
        for (const Level::Kept& kept : level.kept) most = std::max(most, kept.senders.size());
      }
    }
  }
  CHECK(most <= most_senders);
}

TEST_CASE("Buckets hold each element once, on the edges of blocks, and shards are even") {
  const int ranks = GENERATE(2, 7, 1024, 16384);
  const bench::Sizes sizes = bench::gpt2_small();
  const PlannedStep plan(sizes, nodes_of(ranks, {4}));
  std::vector<std::int64_t> loads(ranks);
  std::vector<std::map<std::int64_t, std::int64_t>> ranges(sizes.size());
  for (const Bucket& bucket : plan.buckets) {
    for (const Bucket::Share& share : bucket.shares) {
      loads[share.shard] += share.elements.size();
      ranges[bucket.tensors[share.member]].emplace(share.elements.begin, share.elements.end);
    }
  }
  CHECK(std::ranges::max(loads) - std::ranges::min(loads) <= plan.block);
  CHECK(std::reduce(loads.begin(), loads.end()) == std::reduce(sizes.begin(), sizes.end()));
  for (std::size_t tensor = 0; tensor < sizes.size(); ++tensor) {
    std::int64_t next = 0;
    for (const auto& [begin, end] : ranges[tensor]) {
      if (begin == next && begin % plan.block == 0) next = end;
    }
    REQUIRE(next == sizes[tensor]);
  }
}

TEST_CASE("On 16,384 ranks a step takes few rounds, and about the bytes of a ring") {
  constexpr int ranks = 16384;
  constexpr std::int64_t small_all_reduces = 4;
  const auto [node_sizes, row] = GENERATE(table<std::vector<int>, int>(
      {{{4}, 0}, {{1}, 0}, {{8}, 0}, {{128}, 0}, {{4, 4, 3}, 0}, {{8, 8, 8, 5, 1}, 0}, {{4}, 64}}));
  const bench::Sizes sizes = bench::gpt2_small();
  const PlannedStep plan(sizes, nodes_of(ranks, node_sizes), row);
  const double ring =
      (2 + 2) * static_cast<double>(std::reduce(sizes.begin(), sizes.end())) * (ranks - 1) / ranks;

  std::mt19937 random(1);
  std::size_t of_bucket = 0;
  for (int sample = 0; sample < 40; ++sample) {
    const int rank = sample < 30    ? sample
                     : sample == 30 ? ranks - 1
                                    : static_cast<int>(random() % ranks);
    const BucketItinerary itinerary =
        TreePlanner(plan.grid, rank, plan.block).itinerary(plan.buckets[0], 0);
    of_bucket = std::max(of_bucket, itinerary.reduce.size() + itinerary.gather.size());
    CAPTURE(node_sizes, row, rank);
    REQUIRE(itinerary.incoming + itinerary.partial_sums.size() <= 2 * plan.buckets[0].size);
    REQUIRE(static_cast<double>(plan.jobs_of(rank).count().bytes) <= 1.6 * ring);
  }
  CAPTURE(node_sizes, row);
  CHECK(of_bucket <= 64);
  CHECK(std::ssize(plan.buckets) * static_cast<std::int64_t>(of_bucket) + small_all_reduces <= 400);
}

TEST_CASE("A matrix's owner receives one sum, and sends its weights once") {
  const int ranks = GENERATE(16, 1024, 16384);
  constexpr std::int64_t size = std::int64_t{768} * 3072;
  const PlannedStep plan({size}, nodes_of(ranks, {4}), GENERATE(0, 4), {}, true);
  std::int64_t received = 0;
  for (const PlannedStep::Job& job : plan.jobs_of(0).reduce) {
    for (const PlannedStep::Round& round : job) {
      for (const PlannedStep::Transfer& transfer : round.receives) received += transfer.bytes;
    }
  }
  // The owner receives the sum in fp32. What it receives while helping to form that sum is less
  // than as much again.
  CHECK(received <= 2 * 4 * size);
  CHECK(plan.jobs_of(0).count().bytes <= 2 * 4 * size);
}

}  // namespace
}  // namespace fusestep::detail
