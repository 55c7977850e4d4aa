// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

// These run on four ranks.

namespace fusestep::test {
namespace {

using ColumnCube = Cube<Kokkos::LayoutLeft>;
using RowCube = Cube<Kokkos::LayoutRight>;

struct WithEntries : Shared {
  Rig rig{problem, Sharding{}};
  int rank = world_rank();
};

}  // namespace

TEST_CASE_METHOD(WithEntries, "each rank gets its own entries back, and only on as many ranks") {
  const std::map<std::string, Value> mine{
      {"seed", 42 + rank}, {"time", 0.5 * rank}, {"text", std::string(40 * rank, 'a')}};
  SaveOptions options{
      .values = mine,
      .views = {{"particles", ColumnCube::filled(static_cast<float>(rank), 0, rank)}},
      .per_rank = {"seed", "time", "text", "particles"}};
  options.values["epoch"] = 7 + rank;
  BackgroundSaver saver;
  GENERATE(false, true) ? saver.save(rig.optimizer, path, options)
                        : save(rig.optimizer, path, options);
  saver.wait();

  const auto particles = RowCube::filled(-1, 0, rank);
  const LoadOptions wanted{.views = {{"particles", particles}}, .per_rank = options.per_rank};
  std::map<std::string, Value> expected = mine;
  expected["epoch"] = 7 + rank;
  CHECK(load(rig.optimizer, path, wanted).values == expected);
  CHECK(RowCube::holds(particles, static_cast<float>(rank)));

  on_first(3, [&](MPI_Comm comm) {
    Rig fewer(disguised(problem), Sharding{.comm = comm});
    const Readout before = lasting_state(fewer);
    CHECK(refused(
        [&] { load(fewer.optimizer, path, {.keep_settings = false, .per_rank = {"seed"}}); },
        {"\"seed\"", "4 ranks", "has 3"}));
    CHECK(same_bits(lasting_state(fewer), before));
    CHECK(load(fewer.optimizer, path, files_settings).values ==
          std::map<std::string, Value>{{"epoch", 7}});
  });

  const auto refuses = [&](const LoadOptions& wrong, const Names& words) {
    CHECK(refused_on_all_ranks([&] { load(rig.optimizer, path, wrong); }, words));
  };
  refuses({.per_rank = {"epoch"}}, {"\"epoch\"", "per_rank"});
  refuses({.per_rank = {"particles"}}, {"\"particles\"", "array"});
  refuses({.views = {{"particles", RowCube::filled(0)}}}, {"\"particles\"", "per_rank"});
  refuses({.views = {{"particles", RowCube::filled(0, 0, rank == 2 ? 1 : rank)}},
           .per_rank = {"particles"}},
          {"rank 2", "\"particles\"", "[2, 4, 5]", "[1, 4, 5]"});
  CHECK(rig.optimizer.report().steps == 0);
}

TEST_CASE_METHOD(WithEntries, "entries that differ come back to their ranks without being listed") {
  std::map<std::string, Value> mine{{"text", "a/b\n"}, {"time", 0.1 * rank}};
  if (rank == 2) mine["only%/\n"] = std::string("\0%\n/", 4);
  const float shift = rank == 3 ? 1 : 0;
  const AnyView same = rank % 2 == 0 ? AnyView(RowCube::filled(9)) : ColumnCube::filled(9);
  save(rig.optimizer, path,
       {.values = mine, .views = {{"own", ColumnCube::filled(shift)}, {"same", same}}});

  const auto cube = RowCube::filled(-1);
  const LoadOptions wanted{.views = {{"own", cube}, {"same", RowCube::filled(-1)}}};
  const LoadResult result = load(rig.optimizer, path, wanted);
  CHECK(result.values == mine);
  CHECK(result.from_first_rank.empty());
  CHECK(RowCube::holds(cube, shift));

  on_first(3, [&](MPI_Comm comm) {
    Rig fewer(problem, Sharding{.comm = comm});
    const LoadResult first = load(fewer.optimizer, path, wanted);
    CHECK(first.values == std::map<std::string, Value>{{"text", "a/b\n"}, {"time", 0.0}});
    CHECK(first.from_first_rank == Names{"own", "only%/\n", "time"});
    CHECK(RowCube::holds(cube, 0));
  });
}

TEST_CASE_METHOD(WithEntries, "a NaN in one rank's shard stops the save on all") {
  save(rig.optimizer, path);
  const std::string good = read_file(path);
  Values moment = rig.first_moment("adam.0");
  moment.back() = not_a_number;
  rig.write_state("adam.0", State::first_moment, moment);
  BackgroundSaver saver;
  CHECK(refused_on_all_ranks([&] { save(rig.optimizer, path); }, {"adam.0", "first_moment"}));
  CHECK(refused_on_all_ranks([&] { saver.save(rig.optimizer, path); }, {"adam.0", "first_moment"}));
  CHECK(read_file(path) == good);
}

TEST_CASE_METHOD(Shared, "groups that were added later resume to the bit from the constructor") {
  on_first(3, [&](MPI_Comm comm) {
    Random random(5);
    Problem all;
    for (const auto& [type, size] :
         {std::pair(Type::fp32, 100U), {Type::fp64, 200U}, {Type::fp32, 300U}}) {
      all.groups.push_back(
          random_group(random, "g" + std::to_string(size), Sgd{.lr = 1}, {"", type}, {size}));
    }
    Rig grown(Problem{{all.groups[0]}}, Sharding{.comm = comm});
    for (const std::size_t group : {1, 2}) grown.optimizer.add_group(grown.add(all.groups[group]));
    save(grown.optimizer, path);
    Rig resumed(all, Sharding{.comm = comm});
    load(resumed.optimizer, path);
    for (Rig* each : {&grown, &resumed}) train(*each, all, 0, 3, world_rank());
    CHECK(same_bits(resumed.readout(), grown.readout()));
  });
}

TEST_CASE_METHOD(WithEntries, "an entry in pieces is one array, of which a load takes any block") {
  // Ranks 0 and 1 have the same block, and rank 2 an empty one.
  const int first = rank < 2 ? 0 : 2;
  const int rows = rank < 2 ? 2 : rank == 2 ? 0 : 5;
  save(rig.optimizer, path,
       {.views = {{"field", ColumnCube::filled(0, first, rows)}},
        .pieces = {{"field", {{7, 4, 5}, first}}}});

  const auto whole = RowCube::filled(-1, 0, 7);
  load(rig.optimizer, path, {.views = {{"field", whole}}});
  CHECK(RowCube::holds(whole, 0));

  const Array block(Type::fp32, Values(4), 0, {2, 1, 2}, Spacing::ghost_cells);
  load(rig.optimizer, path,
       {.views = {{"field", block.view()}},
        .pieces = {{"field", {.global_shape = {7, 4, 5}, .offsets = {rank, rank, 3}}}}});
  const double corner = 110 * rank + 3;
  CHECK(block.read() == Values{corner, corner + 1, corner + 100, corner + 101});
  CHECK(block.guards_intact());
}

TEST_CASE_METHOD(WithEntries,
                 "entries that are declared wrongly are refused by name on all ranks") {
  const auto refuses = [&](const SaveOptions& wrong, const Names& words) {
    CHECK(refused_on_all_ranks([&] { save(rig.optimizer, path, wrong); }, words));
  };
  const std::map<std::string, AnyView> rows{{"field", ColumnCube::filled(0, 0, 2)}};
  refuses({.views = rows, .pieces = {{"field", {{9, 4, 5}, 2 * rank}}}},
          {"\"field\"", "(8, 0, 0)", "gap"});
  refuses({.views = rows, .pieces = {{"field", {{5, 4, 5}, rank}}}},
          {"\"field\"", "ranks 0 and 1", "(1, 0, 0)"});
  refuses({.views = rows, .pieces = {{"field", {{7, 4, 5}, 2 * rank}}}},
          {"rank 3", "\"field\"", "within"});
  refuses({.pieces = {{"field", {{8}}}}}, {"\"field\"", "pieces"});
  refuses({.per_rank = {"seed"}}, {"\"seed\"", "per_rank"});
  refuses({.values = {{"seed", rank == 1 ? Value(1.5) : Value(1)}}, .per_rank = {"seed"}},
          {"rank 1", "\"seed\"", "real"});
  CHECK(names_in(folder).empty());
}

TEST_CASE_METHOD(Shared, "narrow state of a transposed field passes through domains exactly") {
  const Tuned usual_blocks({});
  const TunedFiles small({.domain = 2003});
  Random random(3);
  const Precision precision =
      GENERATE(Precision{"", Type::bf16, false, Master::remainder}, Precision{"", Type::fp16});
  Problem field{{random_matrices(random, "field", Adam{.lr = 0.1}, precision, {{23, 19, 31}})}};
  field.groups[0].options.moments = Moments::int8;
  field.groups[0].tensors[0].spacing = Spacing::transposed;
  Rig source(field, Sharding{});
  for (int step = 0; step < 2; ++step) source.step(random_gradients(random, field));
  save(source.optimizer, path);

  Rig same(disguised(field), Sharding{.ranks_per_node = 2});
  load(same.optimizer, path, files_settings);
  CHECK(same_bits(same.readout(), source.readout()));
  field.groups[0].options.moments = Moments::full;
  field.groups[0].tensors[0].spacing = Spacing::dense;
  Rig plain(disguised(field));
  load(plain.optimizer, path, files_settings);
  CHECK(same_bits(plain.readout(), source.readout()));
}

}  // namespace fusestep::test
