// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"
#include "hdf5/faults.hpp"
#include "support/grid.hpp"
#include "support/ranks.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cerrno>
#include <optional>

// These run on four ranks.

namespace fusestep::test {
namespace {

/// A tensor whose rank r holds rows [edges[r], edges[r + 1]), beside a replicated one.
template <class Layout>
struct Pieces {
  Pieces(MPI_Comm comm, const std::vector<int>& edges, float shift)
      : first(edges[world_rank()]),
        piece(Cube<Layout>::filled(shift, first, edges[world_rank() + 1] - first)),
        whole(Cube<Layout>::filled(shift)),
        optimizer(Kokkos::DefaultExecutionSpace(),
                  {Group("all", Adam{})
                       .add("piece", piece, {}, {.piece = Piece{{edges.back(), 4, 5}, first}})
                       .add("whole", whole, {})},
                  {}, on_world({.comm = comm})) {}

  int first;
  typename Cube<Layout>::View piece;
  typename Cube<Layout>::View whole;
  Optimizer optimizer;
};

}  // namespace

TEST_CASE_METHOD(Shared, "a sharded run resumes to the bit, from inside a window too") {
  const Sharding sharding =
      GENERATE(Sharding{}, Sharding{.reduction = Reduction::sum, .ranks_per_node = 2},
               Sharding{.reduction = Reduction::already_reduced});
  const int saved_after = GENERATE(3, 5);
  const int seed = sharding.reduction == Reduction::already_reduced ? 0 : world_rank();
  if (sharding.reduction == Reduction::mean && saved_after == 5) {
    Random random(1);
    problem = every_kind(random, {9}, busy_options());
  }
  problem.options.accumulation.in_gradient_type = sharding.reduction == Reduction::sum;
  Rig live(problem, sharding);
  train(live, problem, 0, saved_after, seed);
  save(live.optimizer, path);
  Rig resumed(disguised(problem), sharding);
  load(resumed.optimizer, path, files_settings);
  for (Rig* rig : {&live, &resumed}) train(*rig, problem, saved_after, 9, seed);
  CHECK(live.optimizer.report().steps == 3);
  CHECK(same_bits(lasting_state(resumed), lasting_state(live)));
}

TEST_CASE_METHOD(Shared, "every kind of state resumes to the bit on other ranks") {
  Random random(1);
  problem = every_family(random);
  const Tuned chunks({.chunk_size = 16});
  Rig straight(problem);
  train(straight, problem, 0, 6);
  for (const int ranks : {2, 3}) {
    on_first(ranks, [&](MPI_Comm comm) {
      Rig rig(problem, Sharding{.comm = comm, .reduction = Reduction::already_reduced});
      if (ranks == 3) load(rig.optimizer, path);
      train(rig, problem, ranks == 2 ? 0 : 3, ranks == 2 ? 3 : 6);
      if (ranks == 2) save(rig.optimizer, path);
      if (ranks == 3) CHECK(same_bits(lasting_state(rig), lasting_state(straight)));
    });
  }
}

TEST_CASE_METHOD(Shared, "an open window keeps its total on any ranks") {
  const Reduction reduction = GENERATE(Reduction::mean, Reduction::sum);
  const Problem one = one_group(Adam{}, {{"w", Values(10, 1)}}, {.accumulation = {.calls = 2}});
  const double first = reduction == Reduction::mean ? 2.5 : 10;  // of 1, 2, 3 and 4
  const auto finish = [&](Rig& rig, int ranks) {
    rig.step({{"w", Values(10, 7)}});
    const double total = first + 7 * (reduction == Reduction::mean ? 1 : ranks);
    CHECK(near(rig.first_moment("w"), Values(10, 0.1 * total)));
  };
  Rig live(one, Sharding{.reduction = reduction});
  live.step({{"w", Values(10, world_rank() + 1)}});
  save(live.optimizer, path);
  save(live.optimizer, path);  // a second fold must not count anything twice
  finish(live, 4);

  on_first(3, [&](MPI_Comm comm) {
    Rig fewer(one, Sharding{.comm = comm, .reduction = reduction});
    load(fewer.optimizer, path, files_settings);
    finish(fewer, 3);
  });
  Rig alone(one);
  load(alone.optimizer, path, files_settings);
  finish(alone, 1);
}

TEST_CASE_METHOD(Shared, "with clipping before the reduction, a save inside a window is refused") {
  Rig rig(problem, Sharding{.clip_before_reduction = true});
  train(rig, problem, 0, 2, world_rank());
  CHECK(refused_on_all_ranks([&] { save(rig.optimizer, path); },
                             {"window", "clip_before_reduction"}));
  train(rig, problem, 2, 3, world_rank());
  CHECK(save(rig.optimizer, path).path == path);
}

TEST_CASE_METHOD(Shared, "state loads on any rank count, and the file shows no trace of it") {
  Rig source(problem, Sharding{});
  train(source, problem, 0, 7, world_rank());
  const SaveOptions entries{.values = {{"epoch", 3}}};
  save(source.optimizer, path, entries);
  const Readout expected = lasting_state(source);

  Rig alone(disguised(problem));
  load(alone.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(alone), expected));
  for (const int ranks : {1, 2, 3}) {
    on_first(ranks, [&](MPI_Comm comm) {
      Rig target(problem, Sharding{.comm = comm});
      CHECK(load(target.optimizer, path).values.at("epoch") == Value(3));
      CHECK(same_bits(lasting_state(target), expected));
      save(target.optimizer, folder + "/again.h5", entries);
      CHECK(read_file(folder + "/again.h5") == read_file(path));
    });
  }
}

TEST_CASE_METHOD(Shared, "weights only, state only and exports work when sharded") {
  Rig source(problem, Sharding{});
  train(source, problem, 0, 3, world_rank());
  save(source.optimizer, path);
  export_weights(source.optimizer, folder + "/weights.h5");
  Rig target(disguised(problem), Sharding{.ranks_per_node = 2});
  load(target.optimizer, GENERATE(true, false) ? path : folder + "/weights.h5",
       {.restore = Restore::weights});
  CHECK(target.optimizer.report().steps == 0);
  load(target.optimizer, path, {.restore = Restore::state, .keep_settings = false});
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Shared, "pieces form one dataset, and load when cut and laid out differently") {
  using Left = Cube<Kokkos::LayoutLeft>;
  using Right = Cube<Kokkos::LayoutRight>;
  const TunedFiles tuned({.domain = 61, .direct = GENERATE(true, false)});
  on_first(3, [&](MPI_Comm comm) {
    Pieces<Kokkos::LayoutLeft> source(comm, {0, 20, 20, 22}, 0);
    source.optimizer.write_state("piece", State::first_moment,
                                 Left::filled(0.5, source.first, source.piece.extent_int(0)));
    source.optimizer.write_state("whole", State::first_moment, Left::filled(0.5));
    save(source.optimizer, path,
         {.views = {{"field", Left::filled(static_cast<float>(world_rank()))}}});
  });

  Pieces<Kokkos::LayoutRight> target(MPI_COMM_WORLD, {0, 0, 5, 6, 22}, -1);
  const auto field = Right::filled(-1);
  load(target.optimizer, path, {.views = {{"field", field}}});
  CHECK(Right::holds(target.piece, 0, target.first));
  CHECK(Right::holds(target.whole, 0));
  CHECK(Right::holds(field, 0));
  target.optimizer.read_state("piece", State::first_moment, target.piece);
  target.optimizer.read_state("whole", State::first_moment, field);
  CHECK(Right::holds(target.piece, 0.5, target.first));
  CHECK(Right::holds(field, 0.5));

  const auto uncut = Left::filled(-1, 0, 22);
  Optimizer alone(Kokkos::DefaultExecutionSpace(), {Group("all", Adam{}).add("piece", uncut, {})});
  load(alone, path, {.allow_extra = true});
  CHECK(Left::holds(uncut, 0));
}

TEST_CASE_METHOD(Shared, "empty shards and a group without tensors step, save and load") {
  const Problem tiny{{{"some", Adam{.lr = 0.1}, {{"w", {1, 1, 1}}}}, {"none", Lamb{}}}};
  Rig source(tiny, Sharding{});
  source.step({{"w", {1, 1, 1}}});
  save(source.optimizer, path);
  Rig target(disguised(tiny), Sharding{});
  load(target.optimizer, path, files_settings);
  CHECK(near(target.weights("w"), {0.9, 0.9, 0.9}));
}

TEST_CASE_METHOD(Shared, "a disk that fails on one rank raises on all, and keeps the old file") {
  const int failing_rank = GENERATE(0, 3);
  const bool in_background = GENERATE(false, true);
  const bool full = GENERATE(false, true);
  CAPTURE(failing_rank, in_background, full);
  // So large that MPI's own files stay below the limit.
  const Problem large = one_group(Lion{}, {{"w", Values(20'000, 1)}});
  const TunedFiles four_domains({.domain = 45'000});
  Rig rig(large, Sharding{});
  save(rig.optimizer, path);
  const std::string before = read_file(path);
  train(rig, large, 0, 2);

  BackgroundSaver saver;
  const auto failing_save = [&] {
    std::optional<FullDisk> disk;
    std::optional<Faults> faults;
    if (world_rank() == failing_rank && full) disk.emplace(100'000);
    if (world_rank() == failing_rank && !full) {
      faults.emplace(Faults::Kinds{.on_sync = [](int) { return EIO; }});
    }
    const SaveOptions all_write{.writers = 4};
    in_background ? saver.save(rig.optimizer, path, all_write)
                  : save(rig.optimizer, path, all_write);
    saver.wait();
  };
  CHECK(refused_on_all_ranks(failing_save, {path}));
  MPI_Barrier(MPI_COMM_WORLD);
  CHECK(read_file(path) == before);
  CHECK(names_in(folder) == Names{"run.h5"});
  MPI_Barrier(MPI_COMM_WORLD);
  save(rig.optimizer, path);
  CHECK(read_file(path) != before);
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_CASE_METHOD(Shared, "bad files and arguments raise the same error on all ranks") {
  Rig rig(problem, Sharding{});
  save(rig.optimizer, path);
  train(rig, problem, 0, 3, world_rank());
  const Readout before = lasting_state(rig);
  const bool odd = world_rank() == 2;
  Rig alone(problem);
  const auto check = [](const std::function<void()>& action, const Names& words) {
    CHECK(refused_on_all_ranks(action, words));
  };
  check([&] { save(rig.optimizer, folder + "/absent/run.h5"); }, {"No such file"});
  check([&] { load(rig.optimizer, folder + "/absent.h5"); }, {"No such file"});
  check([&] { save(rig.optimizer, odd ? path + "x" : path); }, {"rank 2", "run.h5x"});
  check([&] { load(rig.optimizer, path, {.keep_settings = odd}); }, {"rank 2", "keep_settings"});
  check([&] { save(rig.optimizer, path, {.views = {{"v", odd ? AnyView() : device_flag(1)}}}); },
        {"rank 2", "\"v\""});
  check([&] { save({{"a", alone.optimizer}, {"b", rig.optimizer}}, path); }, {"same ranks"});

  const std::string good = read_file(path);
  const auto write_on_root = [&](const std::string& bytes) {
    MPI_Barrier(MPI_COMM_WORLD);
    on_first(1, [&](MPI_Comm) { write_file(path, bytes); });
  };
  for (std::size_t eighth = 1; eighth < 8; ++eighth) {
    write_on_root(std::string(good).replace(good.size() * eighth / 8, 1500, 1500, 'x'));
    check([&] { load(rig.optimizer, path); }, {path});
  }
  CHECK(same_bits(lasting_state(rig), before));

  write_on_root(good);
  const TunedFiles tuned(
      {.after_verifying = [&] { write_on_root(std::string(good.size(), 'x')); }});
  check([&] { load(rig.optimizer, path); }, {"until a load succeeds"});
  check([&] { rig.optimizer.step(); }, {"load"});
}

TEST_CASE_METHOD(Shared, "a background save gives the same file while the ranks step on") {
  Rig rig(problem, Sharding{});
  train(rig, problem, 0, 4, world_rank());
  save(rig.optimizer, path);
  BackgroundSaver saver;
  const SaveResult result = saver.save(rig.optimizer, Folder{folder + "/all"});
  train(rig, problem, 4, 9, world_rank());
  saver.wait();
  int threads = 0;
  MPI_Query_thread(&threads);
  CHECK(result.in_background == (threads == MPI_THREAD_MULTIPLE));
  CHECK(read_file(result.path) == read_file(path));
  CHECK(load(rig.optimizer, Folder{folder + "/all"}).path == result.path);
}

TEST_CASE_METHOD(Shared, "ranks share a file without locks, and under a long path") {
  const Faults faults({.no_locks = true});
  const Folder deep{folder + '/' + std::string(GENERATE(1, 250), 'a')};
  Rig source(problem, Sharding{});
  train(source, problem, 0, 3, world_rank());
  save(source.optimizer, deep);
  Rig target(disguised(problem), Sharding{});
  load(target.optimizer, deep, files_settings);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Shared, "a checkpoint of one grid loads on any other, and on one process") {
  using Parts = std::array<int, 3>;
  const std::vector<Parts> grids{{2, 1, 2}, {1, 4, 1}, {1, 1, 2}, {1, 3, 1}};
  const std::size_t first = GENERATE(0, 1, 2, 3);
  const TunedFiles copies({.domain = 61, .direct = first % 2 == 0});
  Random random(1);
  const Problem fields = with_fields(
      {{random_group(random, "adam", Adam{.lr = 0.1}, {"", Type::fp64}, {Grid::size, 9}),
        random_group(random, "lion", Lion{.lr = 0.1}, {"", Type::bf16, false, Master::remainder},
                     {Grid::size})},
       {.accumulation = {.calls = 2}}});
  const Gradients gradients = random_gradients(random, fields);
  const Sharding same_gradients{.reduction = Reduction::already_reduced};

  Rig unbroken(fields);
  const Grid before(grids[first], world_rank());
  Rig source(before.mine(fields), same_gradients);
  for (int call = 0; call < 3; ++call) source.step(before.mine(gradients));
  for (int call = 0; call < 4; ++call) unbroken.step(gradients);
  save(source.optimizer, path);

  for (const Parts& parts : grids) {
    const Grid after(parts, world_rank());
    Rig resumed(after.mine(disguised(fields)), same_gradients);
    load(resumed.optimizer, path, files_settings);
    resumed.step(after.mine(gradients));
    CHECK(same_bits(resumed.readout(), after.mine(unbroken.readout())));
    CHECK(resumed.guards_intact());
  }
  Rig alone(disguised(fields));
  load(alone.optimizer, path, files_settings);
  alone.step(gradients);
  CHECK(same_bits(alone.readout(), unbroken.readout()));
}

TEST_CASE_METHOD(Shared, "complex blocks and strided entries are saved element for element") {
  using Complex = Kokkos::complex<float>;
  const auto rank = static_cast<double>(world_rank());
  const Kokkos::View<Complex**, Kokkos::LayoutLeft> column("column", 2, 1);
  Array(column).write({rank, -rank, 10 + rank, -10 - rank});
  const Piece piece{.global_shape = {2, 4}, .offsets = {0, world_rank()}};
  Optimizer source(Kokkos::DefaultExecutionSpace(),
                   {Group("all", Adam{}).add("w", column, {}, {.piece = piece})}, {}, on_world());
  const Array entry(Type::fp64, {1, 2, 3, 4, 5, 6}, 0, {2, 3}, Spacing::ghost_cells);
  save(source, path, {.views = {{"entry", entry.view()}}});

  const Array loaded(Type::fp64, Values(6), 0, {2, 3}, Spacing::one_component);
  const Kokkos::View<Complex**, Kokkos::LayoutRight> whole("whole", 2, 4);
  const Array pairs(Type::fp32, Values(16), 0, {2, 4, 2}, Spacing::transposed);
  for (const AnyView& weight : {AnyView(whole), pairs.view()}) {
    Optimizer target(Kokkos::DefaultExecutionSpace(), {Group("all", Adam{}).add("w", weight, {})},
                     {}, on_world());
    load(target, path, {.views = {{"entry", loaded.view()}}});
  }
  const Values expected{0, 0, 1, -1, 2, -2, 3, -3, 10, -10, 11, -11, 12, -12, 13, -13};
  CHECK(Array(whole).read() == expected);
  CHECK(pairs.read() == expected);
  CHECK(loaded.read() == entry.read());
  CHECK(loaded.guards_intact());
}

}  // namespace fusestep::test
