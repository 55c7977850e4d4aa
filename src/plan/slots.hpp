// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "itinerary.hpp"

#include <cstdint>
#include <vector>

namespace fusestep::detail {

/// A bucket as collectives carry it, seen by one rank: a buffer with a slot for each rank. A rank
/// receives the sums of its slot, and gives the others its weights. The runs have gaps between
/// them.
struct SlotLayout {
  struct Slot {
    int rank;
    Range positions;
  };

  std::vector<Run> all{};
  std::vector<Run> held{};    ///< those of this rank's shard
  std::vector<Run> others{};  ///< those of the other shards
  Range own_slot{};
  std::int64_t size = 0;
  /// If this is empty, all slots are as long as `own_slot`, and one collective serves them all.
  /// Otherwise it lists the slots that are not empty, and each takes a collective of its own.
  std::vector<Slot> uneven_slots{};
  /// With replicas a shard is spread over several slots, so its holders need each other's sums.
  bool shares_sums = false;
};

SlotLayout lay_out_slots(const Bucket& bucket, const RankGrid& grid, int rank);

}  // namespace fusestep::detail
