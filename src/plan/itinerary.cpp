// SPDX-License-Identifier: Apache-2.0
#include "plan/itinerary.hpp"

#include <map>
#include <ranges>
#include <utility>

namespace fusestep::detail {
namespace {

/// A share of a bucket, and the rank that forms its sum or starts with its weights.
struct Held {
  Bucket::Share share;
  int holder;
};

/// Shares side by side, in the order of their holders' keys.
class Arrangement {
 public:
  Arrangement(const std::vector<Held>& shares, const Topology& topology) {
    std::vector<std::pair<std::int64_t, std::size_t>> order;
    order.reserve(shares.size());
    for (const Held& each : shares) order.emplace_back(topology.key_of(each.holder), order.size());
    std::ranges::sort(order);
    for (const auto& [key, index] : order) {
      const Bucket::Share& share = shares[index].share;
      keys_.push_back(key);
      runs.push_back({size_, share.elements.begin, share.member,
                      static_cast<std::int32_t>(share.elements.size())});
      size_ += share.elements.size();
    }
  }

  [[nodiscard]] Range positions_of(Range keys) const { return {edge(keys.begin), edge(keys.end)}; }
  [[nodiscard]] Range all() const { return {.end = size_}; }

  std::vector<Run> runs;

 private:
  [[nodiscard]] std::int64_t edge(std::int64_t key) const {
    const auto found = std::ranges::lower_bound(keys_, key);
    return found == keys_.end() ? size_ : runs[found - keys_.begin()].position;
  }

  std::vector<std::int64_t> keys_;
  std::int64_t size_ = 0;
};

/// Cuts `shares` evenly among `holders`, or among as many as they have chunks. Keeps their order.
std::vector<Held> spread(const std::vector<Bucket::Share>& shares, const std::vector<int>& holders,
                         std::int64_t chunk_size, std::int64_t number) {
  std::int64_t total = 0;
  for (const Bucket::Share& share : shares) total += share.elements.size();
  const std::int64_t candidates = std::ssize(holders);
  const std::int64_t chosen = std::clamp<std::int64_t>(total / chunk_size, 1, candidates);
  // Multiples of the golden ratio put the holders of successive buckets far apart in the tree.
  const std::int64_t turn = (number * 0x9E3779B9 & 0xFFFFFFFF) * (candidates / chosen) >> 32;
  const Range packs{.end = divide_up(total, pack_elements)};

  std::vector<Held> held;
  std::int64_t done = 0;
  std::int64_t index = 0;
  for (Bucket::Share share : shares) {
    while (!share.elements.empty()) {
      while (packs.part(index, chosen).end * pack_elements <= done) ++index;
      const Range taken =
          share.elements.slice(0, packs.part(index, chosen).end * pack_elements - done);
      const std::int64_t place = index * candidates / chosen + turn;
      held.push_back({{share.member, share.shard, taken}, holders[place]});
      share.elements.begin = taken.end;
      done += taken.size();
    }
  }
  return held;
}

/// Appends the rounds of an itinerary.
class Rounds {
 public:
  explicit Rounds(BucketItinerary& itinerary) : itinerary_(itinerary) {}

  /// The rounds that are appended from now on use this arrangement's runs.
  void use(const Arrangement& arrangement) {
    arrangement_ = &arrangement;
    itinerary_.runs.push_back(arrangement.runs);
  }

  void reduce_scatter(const std::vector<Level>& levels, bool is_final) {
    if (levels.empty()) {
      Round round = start();
      add_sum(round, {arrangement_->all(), Summation::Own::gradients, is_final, {}});
      itinerary_.reduce.push_back(std::move(round));
    }
    for (const Level& level : levels) {
      const bool is_first = &level == &levels.front();
      Round round = start();
      for (const Level::Sent& sent : level.sent) {
        add(round.sends, {sent.peer, terms_of(is_first), arrangement_->positions_of(sent.keys)});
      }
      for (const Level::Kept& kept : level.kept) {
        Summation sum{.range = arrangement_->positions_of(kept.keys),
                      .own = is_first ? Summation::Own::gradients : Summation::Own::partial_sums,
                      .is_final = is_final && &level == &levels.back(),
                      .terms = {}};
        if (sum.range.empty()) continue;
        for (const Level::Sender& sender : kept.senders) {
          sum.terms.push_back(receive(round, {sender.peer, terms_of(sender.is_first), sum.range}));
        }
        add_sum(round, std::move(sum));
      }
      itinerary_.reduce.push_back(std::move(round));
    }
  }

  void all_gather(const std::vector<Level>& levels, Payload payload) {
    for (const Level& level : std::views::reverse(levels)) {
      Round round = start();
      for (const Level::Kept& kept : level.kept) {
        const Range range = arrangement_->positions_of(kept.keys);
        for (const Level::Sender& sender : kept.senders) {
          add(round.sends, {sender.peer, payload, range});
        }
      }
      for (const Level::Sent& sent : level.sent) {
        add(round.receives, {sent.peer, payload, arrangement_->positions_of(sent.keys)});
      }
      (payload == Payload::weights ? itinerary_.gather : itinerary_.reduce)
          .push_back(std::move(round));
    }
  }

  /// The holders' sums go to the owners, and the owners' weights to the holders.
  void between_holders_and_owners(const std::vector<Held>& held, int rank) {
    Round collect = start();
    Round scatter = start();
    for (std::size_t index = 0; index < held.size(); ++index) {
      const Run& run = arrangement_->runs[index];
      const Range range{run.position, run.position + run.count};
      const int holder = held[index].holder;
      const int owner = held[index].share.shard;
      if (holder == rank && owner == rank) {
        add_sum(collect, {range, Summation::Own::partial_sums, true, {}});
      } else if (holder == rank) {
        collect.sends.push_back({owner, Payload::partial_sums, range});
        scatter.receives.push_back({owner, Payload::weights, range});
      } else if (owner == rank) {
        collect_from(holder, range, collect);
        scatter.sends.push_back({holder, Payload::weights, range});
      }
    }
    itinerary_.reduce.push_back(std::move(collect));
    itinerary_.gather.push_back(std::move(scatter));
  }

 private:
  static Payload terms_of(bool is_first) {
    return is_first ? Payload::gradients : Payload::partial_sums;
  }

  static void add(std::vector<Message>& messages, const Message& message) {
    if (!message.range.empty()) messages.push_back(message);
  }

  Round start() {
    incoming_ = 0;
    return {.runs = itinerary_.runs.size() - 1};
  }

  Message receive(Round& round, Message message, std::int64_t alignment = pack_elements) {
    message.offset = round_up(incoming_, alignment);
    incoming_ = message.offset + message.range.size();
    itinerary_.incoming = std::max(itinerary_.incoming, incoming_);
    round.receives.push_back(message);
    return message;
  }

  void add_sum(Round& round, Summation sum) {
    Range& span = itinerary_.partial_sums;
    if (!sum.is_final) {
      span = span.empty()
                 ? sum.range
                 : Range{std::min(span.begin, sum.range.begin), std::max(span.end, sum.range.end)};
    }
    round.sums.push_back(std::move(sum));
  }

  /// Neighbours arrive side by side, so that one kernel stores them all.
  void collect_from(int holder, Range range, Round& round) {
    const Message message = receive(round, {holder, Payload::partial_sums, range}, 1);
    Summation* latest = round.sums.empty() ? nullptr : &round.sums.back();
    if (latest != nullptr && latest->own == Summation::Own::nothing &&
        latest->range.end == range.begin) {
      latest->range.end = latest->terms.front().range.end = range.end;
    } else {
      add_sum(round, {range, Summation::Own::nothing, true, {message}});
    }
  }

  BucketItinerary& itinerary_;
  const Arrangement* arrangement_ = nullptr;
  std::int64_t incoming_ = 0;
};

/// Each share with its owner in one replica.
std::vector<Held> held_by_owners(const Bucket& bucket, const RankGrid& grid, int replica) {
  std::vector<Held> held;
  held.reserve(bucket.shares.size());
  for (const Bucket::Share& share : bucket.shares) {
    held.push_back({share, grid.rank_at(replica, share.shard)});
  }
  return held;
}

}  // namespace

void BucketItinerary::translate_peers(std::span<const int> ranks) {
  const auto translate = [&](std::vector<Message>& messages) {
    for (Message& message : messages) message.peer = ranks[message.peer];
  };
  for (std::vector<Round>* rounds : {&reduce, &gather}) {
    for (Round& round : *rounds) {
      translate(round.sends);
      translate(round.receives);
      for (Summation& sum : round.sums) translate(sum.terms);
    }
  }
}

TreePlanner::TreePlanner(const RankGrid& grid, int rank, std::int64_t chunk_size)
    : grid_(grid),
      rank_(rank),
      chunk_size_(chunk_size),
      world_(grid.world().levels_of(rank)),
      row_(grid.row(grid.replica_of(rank)).levels_of(rank)),
      column_(grid.column(grid.shard_of(rank)).levels_of(rank)) {}

BucketItinerary TreePlanner::itinerary(const Bucket& bucket, std::int64_t number) const {
  if (bucket.has_single_owners) return for_single_owners(bucket, number);
  if (grid_.replicas() > 1) return for_replicas(bucket, number);
  BucketItinerary itinerary;
  Rounds rounds(itinerary);
  const Arrangement by_owner(held_by_owners(bucket, grid_, 0), grid_.world());
  rounds.use(by_owner);
  rounds.reduce_scatter(world_, true);
  rounds.all_gather(world_, Payload::weights);
  return itinerary;
}

// All ranks share the summing, so that an owner receives one finished sum of its tensor instead of
// every rank's terms.
BucketItinerary TreePlanner::for_single_owners(const Bucket& bucket, std::int64_t number) const {
  BucketItinerary itinerary;
  Rounds rounds(itinerary);
  const std::vector<Held> held =
      spread(bucket.shares, grid_.world().ranks_by_key(), chunk_size_, number);
  const Arrangement by_holder(held, grid_.world());
  rounds.use(by_holder);
  rounds.reduce_scatter(world_, false);
  rounds.between_holders_and_owners(held, rank_);
  rounds.all_gather(world_, Payload::weights);
  return itinerary;
}

// Each sum is formed by one replica and copied to the others, so that they agree to the bit.
BucketItinerary TreePlanner::for_replicas(const Bucket& bucket, std::int64_t number) const {
  std::map<int, std::vector<Bucket::Share>> by_shard;
  for (const Bucket::Share& share : bucket.shares) by_shard[share.shard].push_back(share);
  const int own_shard = grid_.shard_of(rank_);
  std::vector<Held> in_world;
  std::vector<Held> in_column;
  for (const auto& [shard, shares] : by_shard) {
    const std::vector<Held> held =
        spread(shares, grid_.column(shard).ranks_by_key(), chunk_size_, number + shard);
    in_world.insert(in_world.end(), held.begin(), held.end());
    if (shard == own_shard) in_column = held;
  }

  BucketItinerary itinerary;
  Rounds rounds(itinerary);
  const Arrangement by_holder(in_world, grid_.world());
  rounds.use(by_holder);
  rounds.reduce_scatter(world_, true);
  const Arrangement by_replica(in_column, grid_.column(own_shard));
  rounds.use(by_replica);
  rounds.all_gather(column_, Payload::sums);
  const int replica = grid_.replica_of(rank_);
  const Arrangement by_owner(held_by_owners(bucket, grid_, replica), grid_.row(replica));
  rounds.use(by_owner);
  rounds.all_gather(row_, Payload::weights);
  return itinerary;
}

}  // namespace fusestep::detail
