// SPDX-License-Identifier: Apache-2.0
#include "device/tuning.hpp"
#include "plan/chunks.hpp"
#include "plan/owners.hpp"
#include "plan/shard_loads.hpp"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

namespace fusestep::detail {
namespace {

using Sizes = std::vector<std::int64_t>;

/// Whether the chunks follow one another from 0 to `size`.
bool cover_once(const std::vector<Chunk>& chunks, std::int64_t size) {
  std::int64_t next = 0;
  for (const Chunk& chunk : chunks) {
    if (chunk.begin != next || chunk.count <= 0) return false;
    next += chunk.count;
  }
  return next == size;
}

ShardLoads even_loads(int shards) {
  std::vector<int> all(static_cast<std::size_t>(shards));
  std::iota(all.begin(), all.end(), 0);
  return ShardLoads(all);
}

std::vector<Chunk> chunks_of(const std::vector<Part>& parts, std::int64_t block) {
  std::vector<Chunk> chunks;
  for (const Part& part : parts) append_chunks(chunks, 0, part.elements, block);
  return chunks;
}

TEST_CASE("a tensor that would overload one owner is divided at its cuts") {
  std::vector<double> loads(3);
  const auto parts = assign_owners({{60, {0, 10, 20, 30, 40, 50, 60}}, {1, {0, 4, 8}}}, loads);
  REQUIRE(parts[0].size() == 3);
  for (std::int64_t k = 0; k < 3; ++k) CHECK(parts[0][k].elements == Range{20 * k, 20 * k + 20});
  CHECK(parts[1].size() == 1);
  std::ranges::sort(loads);
  CHECK(loads == std::vector<double>{20, 20, 21});
}

}  // namespace

TEST_CASE("a tensor of 2^31 + 5 elements is covered once") {
  const std::int64_t size = (std::int64_t{1} << 31) + 5;
  const std::int64_t block = Tuning{}.chunk_size;
  for (const int shards : {1, 3}) {
    CHECK(cover_once(chunks_of(even_loads(shards).cut(size, block, 1), block), size));
  }
}

TEST_CASE("shards cover every tensor once, on block edges") {
  std::mt19937 random(7);
  for (int trial = 0; trial < 300; ++trial) {
    Sizes sizes(random() % 6);
    for (std::int64_t& size : sizes) size = random() % 3 == 0 ? 0 : random() % 100;
    const int shards = 1 + static_cast<int>(random() % 9);
    const std::int64_t block = 1 + random() % 20;
    ShardLoads loads = even_loads(shards);
    CAPTURE(sizes, shards, block);

    bool is_right = true;
    for (const std::int64_t size : sizes) {
      const auto chunks = chunks_of(loads.cut(size, block, 1), block);
      is_right = is_right && cover_once(chunks, size);
      for (const Chunk& chunk : chunks) is_right = is_right && chunk.begin % block == 0;
    }
    REQUIRE(is_right);
  }
}

TEST_CASE("threads share chunks without gap or overlap, and evenly") {
  std::vector<Chunk> chunks;
  for (std::int32_t tensor = 0; tensor < 1000; ++tensor)
    append_chunks(chunks, tensor, {0, 100}, 8192);
  append_chunks(chunks, 1000, {0, 1'000'000}, 8192);
  for (const int threads : {1, 2, 3, 7}) {
    std::int64_t next = 0;
    for (int thread = 0; thread < threads; ++thread) {
      const Range share = share_of_chunks(chunks.data(), std::ssize(chunks), thread, threads);
      REQUIRE(share.begin == next);
      const std::int64_t before = next == 0 ? 0 : chunks[next - 1].work_end;
      CHECK(chunks[share.end - 1].work_end - before < chunks.back().work_end / threads + 2 * 8192);
      next = share.end;
    }
    CHECK(next == std::ssize(chunks));
  }
}

TEST_CASE("100 billion weights are balanced within 1% over 16,384 ranks, in little memory") {
  constexpr std::int64_t width = 10240;
  Sizes sizes{50257 * width};
  for (int layer = 0; layer < 80; ++layer) {
    sizes.insert(sizes.end(), {width, 3 * width * width, 3 * width, width * width, width,
                               4 * width * width, 4 * width, 4 * width * width, width});
  }
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  REQUIRE(total > 100'000'000'000);
  constexpr int ranks = 16384;
  const std::int64_t block = Tuning{}.chunk_size;
  ShardLoads loads = even_loads(ranks);

  Sizes shares(ranks);
  std::vector<Chunk> chunks;
  for (const std::int64_t size : sizes) {
    for (const auto& [shard, elements] : loads.cut(size, block, 1)) {
      shares[shard] += elements.size();
      if (shard == ranks / 3) append_chunks(chunks, 0, elements, block);
    }
    append_chunks(chunks, 0, {0, size}, whole_tensor_chunks * block);
  }
  const auto [least, most] = std::minmax_element(shares.begin(), shares.end());
  CHECK(*most - *least < total / ranks / 100);
  CHECK(chunks.capacity() * sizeof(Chunk) < (std::size_t{128} << 20U));
}

TEST_CASE("whole tensors go to owners by cost") {
  std::vector<double> known(3);
  std::vector<MatrixJob> jobs;
  for (const double cost : {2, 8, 3, 3, 4, 4}) jobs.push_back({cost, {0, 1}});
  std::vector<double> loads(3);
  for (std::size_t job = 0; const std::vector<Part>& parts : assign_owners(jobs, known))
    loads[parts.at(0).shard] += jobs[job++].cost;
  CHECK(known == loads);
  // A later job goes to the least loaded.
  CHECK(loads[assign_owners({{5, {0, 1}}}, known)[0][0].shard] == 7);
  std::sort(loads.begin(), loads.end());
  CHECK(loads == std::vector<double>{7, 8, 9});  // 4 + 3; 8; 4 + 3 + 2
}

}  // namespace fusestep::detail
