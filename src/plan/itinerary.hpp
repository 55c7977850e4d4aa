// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "buckets.hpp"
#include "rank_grid.hpp"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

// The messages and sums of one rank for one bucket, as plain data. Ranges count positions in a list
// of runs, in which the elements that go to one group of ranks lie side by side.

namespace fusestep::detail {

/// Consecutive elements of one tensor.
struct Run {
  std::int64_t position;
  std::int64_t begin;   ///< in the tensor
  std::int32_t member;  ///< in Bucket::tensors
  std::int32_t count;
};

/// What a message holds.
enum class Payload : std::uint8_t {
  gradients,     ///< one rank's, in their own type
  partial_sums,  ///< in fp32, or fp64 for fp64
  sums,          ///< over all ranks
  weights
};

struct Message {
  int peer;
  Payload payload;
  Range range;
  /// Where gradients or partial sums arrive in a buffer, counted in elements of a sum.
  std::int64_t offset = 0;
};

/// Adds what has arrived to what this rank has, in that order.
struct Summation {
  enum class Own : std::uint8_t { gradients, partial_sums, nothing };

  Range range;
  Own own;
  bool is_final;               ///< it goes to the shard's sums, and not to the partial ones
  std::vector<Message> terms;  ///< each covers `range`
};

/// Messages that are under way together, and the sums that follow them.
struct Round {
  std::size_t runs = 0;  ///< which of the itinerary's lists
  std::vector<Message> sends{};
  std::vector<Message> receives{};
  std::vector<Summation> sums{};
};

struct BucketItinerary {
  std::vector<std::vector<Run>> runs{};
  std::vector<Round> reduce{};  ///< leaves each shard's sums with its owners
  std::vector<Round> gather{};  ///< gives all ranks the owners' weights
  Range partial_sums{};         ///< the positions that they span
  std::int64_t incoming = 0;    ///< the end of the furthest `offset`

  void drop_reduction() { *this = {.runs = std::move(runs), .gather = std::move(gather)}; }
  /// For an itinerary made among a subset of the ranks: replaces each peer, an index into `ranks`,
  /// by the rank itself.
  void translate_peers(std::span<const int> ranks);
};

/// Makes the itineraries of one rank.
class TreePlanner {
 public:
  TreePlanner(const RankGrid& grid, int rank, std::int64_t chunk_size);

  /// Where only some ranks form a bucket's sums, its `number` decides which.
  [[nodiscard]] BucketItinerary itinerary(const Bucket& bucket, std::int64_t number) const;

 private:
  [[nodiscard]] BucketItinerary for_single_owners(const Bucket& bucket, std::int64_t number) const;
  [[nodiscard]] BucketItinerary for_replicas(const Bucket& bucket, std::int64_t number) const;

  const RankGrid& grid_;
  int rank_;
  std::int64_t chunk_size_;
  std::vector<Level> world_;
  std::vector<Level> row_;
  std::vector<Level> column_;
};

/// From this many chunks on, packing a run takes longer than sending it as a message of its own.
inline constexpr std::int64_t long_run_chunks = 4;

/// Cuts a message into those that are really sent, and calls `body(range, run)` for each. A run of
/// at least `long_run` elements travels by itself, from and to its tensor. Shorter neighbours are
/// packed into one message, whose `run` is null. Partial sums always lie side by side.
template <class Body>
void for_each_segment(const Message& message, std::span<const Run> runs, std::int64_t long_run,
                      const Body& body) {
  std::int64_t done = message.range.begin;
  if (message.payload != Payload::partial_sums) {
    for (auto run = std::ranges::lower_bound(runs, done, {}, &Run::position);
         run != runs.end() && run->position < message.range.end; ++run) {
      if (run->count < long_run) continue;
      if (done < run->position) body(Range{done, run->position}, static_cast<const Run*>(nullptr));
      done = run->position + run->count;
      body(Range{run->position, done}, &*run);
    }
  }
  if (done < message.range.end)
    body(Range{done, message.range.end}, static_cast<const Run*>(nullptr));
}

}  // namespace fusestep::detail
