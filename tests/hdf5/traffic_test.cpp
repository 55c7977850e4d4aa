// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"
#include "hdf5/faults.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <array>
#include <filesystem>
#include <map>
#include <set>

// What reaches the file system from four ranks on one machine.

namespace {

std::vector<std::map<std::string, std::string>>& hints_of_opens() {
  static std::vector<std::map<std::string, std::string>> all;
  return all;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): MPI's name
extern "C" int MPI_File_open(MPI_Comm comm, const char* filename, int amode, MPI_Info info,
                             MPI_File* fh) {
  auto& hints = hints_of_opens().emplace_back();
  for (const char* key : {"striping_factor", "striping_unit", "site_hint"}) {
    std::array<char, 256> value{};
    int is_set = 0;
    MPI_Info_get(info, key, value.size() - 1, value.data(), &is_set);
    if (is_set != 0) hints[key] = value.data();
  }
  const bool is_new = !std::filesystem::exists(filename);
  const int status = PMPI_File_open(comm, filename, amode, info, fh);
  hints["created"] = is_new && status == MPI_SUCCESS ? "yes" : "no";
  return status;
}

namespace fusestep::test {
namespace {

constexpr std::int64_t mib = 1 << 20;

std::int64_t sum_of_ranks(std::int64_t own) {
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  return own;
}

std::vector<FileCall> calls_of(const std::string& folder, const std::function<void()>& work) {
  std::vector<FileCall> calls;
  const Faults watching({.folder = folder, .on_call = [&](const FileCall& call) {
                           calls.push_back(call);
                           return 0;
                         }});
  work();
  return calls;
}

enum class Division : std::uint8_t { sharded, replicas, columns, grid };

/// With AdamW's moments, 24 MiB. Element (i, j) is 1024 i + j, unless the matrix is blank.
struct ColumnMajor {
  ColumnMajor(Division division, bool is_blank)
      : rows(division == Division::grid ? 1024 : 2048),
        columns(division == Division::grid      ? 512
                : division == Division::columns ? 256
                                                : 1024),
        offsets{world_rank() % (2048 / rows) * rows, world_rank() / (2048 / rows) * columns % 1024},
        weight("weight", rows, columns),
        optimizer(
            Kokkos::DefaultExecutionSpace(),
            {Group("all", Adam{})
                 .add("w", weight, {},
                      {.piece = columns < 1024 ? std::optional(Piece{{2048, 1024}, 0, offsets})
                                               : std::nullopt})},
            {}, on_world({.ranks_per_node = division == Division::replicas ? 1 : 0})) {
    if (!is_blank) Array(weight).write(expected());
  }

  [[nodiscard]] Values expected() const {
    Values values;
    for (std::int64_t j = offsets[1]; j < offsets[1] + columns; ++j) {
      for (std::int64_t i = offsets[0]; i < offsets[0] + rows; ++i)
        values.push_back(static_cast<double>(1024 * i + j));
    }
    return values;
  }

  std::int64_t rows;
  std::int64_t columns;
  std::vector<std::int64_t> offsets;
  Kokkos::View<float**, Kokkos::LayoutLeft> weight;
  Optimizer optimizer;
};

struct Large : Shared {
  Tuned usual_blocks{{}};
  TunedFiles usual_domains{{}};
};

}  // namespace

TEST_CASE_METHOD(Large,
                 "few ranks write large aligned ranges, and all read the file twice at most") {
  const auto [division, writers] = GENERATE(table<Division, int>({{Division::sharded, 0},
                                                                  {Division::replicas, 2},
                                                                  {Division::columns, 3},
                                                                  {Division::grid, 4}}));
  CAPTURE(writers);
  ColumnMajor source(division, false);
  const std::vector<FileCall> saving =
      calls_of(folder, [&, count = writers] { save(source.optimizer, path, {.writers = count}); });
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path));
  REQUIRE(size > 24 * mib);

  constexpr std::int64_t page = 65'536;
  std::vector<int> writers_of_page(static_cast<std::size_t>(size / page + 1));
  std::int64_t writes = 0;
  for (const FileCall& call : saving) {
    CHECK(call.name != "pread");
    if (call.name != "pwrite") continue;
    ++writes;
    // Every write is aligned, except that of the checksums.
    if (call.size != 3 * sizeof(std::uint64_t)) CHECK(call.offset % mib == 0);
    std::fill(writers_of_page.begin() + call.offset / page,
              writers_of_page.begin() + (call.offset + call.size - 1) / page + 1, 1);
  }
  MPI_Allreduce(MPI_IN_PLACE, writers_of_page.data(), static_cast<int>(writers_of_page.size()),
                MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  CHECK(std::set(writers_of_page.begin(), writers_of_page.end()) == std::set{1});
  CHECK(size / sum_of_ranks(writes) >= mib);
  CHECK(sum_of_ranks(writes > 0 ? 1 : 0) == std::max(writers, 1));
  CHECK(saving.empty() == (writes == 0));

  ColumnMajor target(division == Division::grid ? Division::replicas : division, true);
  std::int64_t bytes_read = 0;
  for (const FileCall& call :
       calls_of(folder, [&] { load(target.optimizer, path, files_settings); }))
    bytes_read += call.size;
  CHECK(sum_of_ranks(bytes_read) <= size * 21 / 10);
  CHECK(same_bits(Array(target.weight).read(), target.expected()));
}

TEST_CASE_METHOD(Large, "a file of many small tensors is read twice at most too") {
  Random random(1);
  Rig rig({{random_group(random, "small", Adam{}, {"", Type::fp32},
                         std::vector<std::size_t>(300, 200))}},
          Sharding{.ranks_per_node = 1});
  save(rig.optimizer, path);
  std::int64_t bytes_read = 0;
  for (const FileCall& call : calls_of(folder, [&] { load(rig.optimizer, path); }))
    bytes_read += call.size;
  CHECK(sum_of_ranks(bytes_read) <=
        static_cast<std::int64_t>(std::filesystem::file_size(path)) * 21 / 10);
}

TEST_CASE_METHOD(Large, "MPI creates a file only for the caller's hints") {
  using Hints = std::map<std::string, std::string>;
  const auto hints_for = [&](Optimizer& optimizer, const Location& location, const Hints& given) {
    hints_of_opens().clear();
    save(optimizer, location, {.hints = given});
    CHECK(sum_of_ranks(std::ssize(hints_of_opens())) <= 1);
    return hints_of_opens().empty() ? Hints{} : hints_of_opens()[0];
  };
  const auto on_root = [](const Hints& hints) { return world_rank() == 0 ? hints : Hints{}; };
  ColumnMajor large(Division::sharded, false);
  Rig small(problem, Sharding{});
  CHECK(hints_for(large.optimizer, path, {}).empty());
  const Hints chosen{{"striping_factor", "2"}, {"striping_unit", "16777216"}, {"site_hint", "on"}};
  Hints expected = chosen;
  expected["created"] = "yes";
  CHECK(hints_for(large.optimizer, path, chosen) == on_root(expected));
  CHECK(hints_for(large.optimizer, Folder{folder + "/ufs:" + std::string(240, 'a')}, chosen) ==
        on_root(expected));
  save(large.optimizer, path, {.hints = {{"striping_unit", std::to_string((1 << 30) - 4096)}}});
  load(large.optimizer, path);
  CHECK(same_bits(Array(large.weight).read(), large.expected()));

  std::int64_t writes = 0;
  for (const FileCall& call : calls_of(folder, [&] {
         save(large.optimizer, path, {.hints = {{"cb_nodes", "4"}, {"striping_unit", "16777216"}}});
       })) {
    if (call.name == "pwrite" && call.offset % (16 * mib) == 0) ++writes;
  }
  CHECK(writes == (world_rank() < 2 ? 1 : 0));

  CHECK(refused_on_all_ranks(
      [&] { save(small.optimizer, path, {.hints = {{"striping_unit", "4M"}}}); },
      {"striping_unit", "4M", "whole number"}));
  CHECK(refused_on_all_ranks([&] { save(small.optimizer, path, {.hints = {{"key", ""}}}); },
                             {"key"}));
  CHECK(refused_on_all_ranks([&] { save(small.optimizer, path, {.writers = -1}); }, {"writers"}));
  CHECK(refused_on_all_ranks([&] { save(small.optimizer, path, {.writers = world_rank()}); },
                             {"writers", "rank 1"}));
}

}  // namespace fusestep::test
