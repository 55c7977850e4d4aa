// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "shard_loads.hpp"

#include <cstdint>
#include <span>
#include <vector>

namespace fusestep::detail {

/// A tensor whose weights are the same on several ranks.
struct BucketedTensor {
  std::int32_t tensor;
  int kind;               ///< only tensors of one kind share a bucket
  bool has_single_owner;  ///< its one part names a rank, and has no replicas
  std::span<const Part> parts;
  /// If other ranks have other blocks of it: the size of the largest. Each block takes as much room
  /// as that one, so that all ranks form the same list of buckets.
  std::int64_t largest_block = 0;
};

/// What travels together: for each shard, about as many elements of a run of tensors.
struct Bucket {
  struct Share {
    std::int32_t member;  ///< in `tensors`
    int shard;
    Range elements;
  };

  int kind = 0;
  bool has_single_owners = false;
  std::int64_t size = 0;
  std::vector<std::int32_t> tensors{};
  std::vector<Share> shares{};
};

/// One bucket crosses the network while another is summed or moves within the node, and a third
/// fills the gaps that uneven messages leave.
inline constexpr int buckets_under_way = 3;

/// With collectives, one bucket travels while the one before it is unpacked and the next is packed.
inline constexpr int collectives_under_way = 2;

// These choose the capacity of the buckets for a model of so many elements. `unit` is
// Tuning::bucket.

/// Enough buckets to keep the links busy and to overlap, but few enough for their rounds to cost
/// little.
std::int64_t tree_capacity(std::int64_t elements, std::int64_t unit, bool has_doubles);
/// Over NVLink a collective needs some tens of MiB to hide its latency. So a bucket's sums take
/// from 32 to 128 MiB, or more if that is less than a `block_for_each_rank`.
std::int64_t collective_capacity(std::int64_t elements, std::int64_t unit, bool has_doubles,
                                 std::int64_t block_for_each_rank);

/// Fills buckets in the order of the tensors. Each is filled to `capacity` elements, and may exceed
/// that by less than a chunk. A tensor may span several buckets.
std::vector<Bucket> form_buckets(std::span<const BucketedTensor> tensors, std::int64_t capacity,
                                 std::int64_t chunk_size);

}  // namespace fusestep::detail
