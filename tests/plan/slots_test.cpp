// SPDX-License-Identifier: Apache-2.0
#include "plan/slots.hpp"
#include "device/tuning.hpp"
#include "gpt2.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <numeric>
#include <random>
#include <set>

namespace fusestep::detail {
namespace {

RankGrid grid_of(int ranks, int shards) {
  std::vector<int> rows(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) rows[rank] = rank / shards;
  return {rows, rows};
}

std::vector<Bucket> buckets_of(const std::vector<std::int64_t>& sizes, const RankGrid& grid,
                               std::int64_t capacity, std::int64_t block) {
  ShardLoads loads(grid.shards_by_key());
  std::vector<std::vector<Part>> parts;
  std::vector<BucketedTensor> tensors;
  parts.reserve(sizes.size());
  tensors.reserve(sizes.size());
  for (const std::int64_t size : sizes) {
    tensors.push_back({static_cast<std::int32_t>(tensors.size()), 0, false,
                       parts.emplace_back(loads.cut(size, block, 1))});
  }
  return form_buckets(tensors, capacity, block);
}

using Elements = std::multiset<std::pair<int, std::int64_t>>;

Elements elements_in(const std::vector<Run>& runs, Range positions) {
  Elements elements;
  for (const Run& run : runs) {
    const Range part = positions.within({run.position, run.position + run.count});
    for (std::int64_t at = part.begin; at < part.end; ++at) {
      elements.emplace(run.member, run.begin + at - run.position);
    }
  }
  return elements;
}

Elements elements_of(const Bucket& bucket, const std::function<bool(int shard)>& is_wanted) {
  Elements elements;
  for (const auto& [member, shard, range] : bucket.shares) {
    for (std::int64_t i = range.begin; i < range.end && is_wanted(shard); ++i) {
      elements.emplace(member, i);
    }
  }
  return elements;
}

TEST_CASE("the slots hold each element once, with a rank that has its shard") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 60; ++trial) {
    const int shards = 1 + static_cast<int>(random() % 5);
    const RankGrid grid = grid_of(shards * (1 + static_cast<int>(random() % 3)), shards);
    std::vector<std::int64_t> sizes(1 + random() % 4);
    for (std::int64_t& size : sizes) size = random() % 150;
    CAPTURE(sizes, shards, grid.ranks());
    for (const Bucket& bucket : buckets_of(sizes, grid, 200, 1 + random() % 12)) {
      Elements in_slots;
      for (int rank = 0; rank < grid.ranks(); ++rank) {
        const SlotLayout layout = lay_out_slots(bucket, grid, rank);
        const int own = grid.shard_of(rank);
        const Range all{.end = layout.size};
        REQUIRE(elements_in(layout.held, all) ==
                elements_of(bucket, [&](int shard) { return shard == own; }));
        REQUIRE(elements_in(layout.others, all) ==
                elements_of(bucket, [&](int shard) { return shard != own; }));
        REQUIRE(elements_in(layout.others, layout.own_slot).empty());
        in_slots.merge(elements_in(layout.all, layout.own_slot));
      }
      REQUIRE(in_slots == elements_of(bucket, [](int) { return true; }));
    }
  }
}

TEST_CASE("GPT-2 small travels in a few large collectives with little padding") {
  const int ranks = GENERATE(2, 8, 64);
  const RankGrid grid = grid_of(ranks, ranks);
  const std::vector<std::int64_t> sizes = bench::gpt2_small();
  const std::int64_t weights = std::reduce(sizes.begin(), sizes.end());
  const Tuning tuning;
  const auto buckets = buckets_of(
      sizes, grid, collective_capacity(weights, tuning.bucket, false, ranks * tuning.chunk_size),
      tuning.chunk_size);
  CHECK(buckets.size() == 8);
  std::int64_t carried = 0;
  for (const Bucket& bucket : buckets) {
    const SlotLayout layout = lay_out_slots(bucket, grid, 0);
    CHECK(layout.uneven_slots.empty());
    carried += layout.size;
  }
  CAPTURE(ranks);
  CHECK(carried < weights * 105 / 100);
}

}  // namespace
}  // namespace fusestep::detail
