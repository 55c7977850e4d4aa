// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "exchange/traffic.hpp"
#include "support/grid.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

using Parts = std::array<int, 3>;

/// Some grids have a block for each rank, of which some are empty. Others have fewer blocks, which
/// the ranks then share unevenly.
std::vector<Parts> all_grids() {
  const int ranks = world_size();
  std::vector<Parts> grids{{1, ranks, 1}, {1, 1, 1}};
  if (ranks > 2) grids.push_back({1, 1, 2});
  if (ranks >= 4) grids.push_back({2, 1, 2});
  if (ranks > 4) grids.push_back({1, 5, 1});
  return grids;
}

detail::Tuning small_buckets() {
  return {.chunk_size = 4, .bucket = 20, .node_of_rank = [](int rank) { return rank / 3; }};
}

TEST_CASE("Strided Views are exchanged as dense ones are, by every transport", "[exchange]") {
  const Tuned tuned({.chunk_size = 2, .bucket = 100});
  Random random(1);
  const Problem problem = with_fields(
      {{random_group(random, "wide", Lamb{.lr = 0.1}, {"", Type::fp32}, {Grid::size, 3}),
        random_group(random, "narrow", Adam{.lr = 0.1}, {"", Type::bf16}, {Grid::size})}});
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    Rig plain(problem, sharding);
    Rig strided(spaced(problem, Spacing::ghost_cells, Spacing::transposed), sharding);
    const Gradients gradients = random_rank_gradients(random, problem)[world_rank()];
    for (Rig* rig : {&plain, &strided}) rig->step(gradients);
    CHECK(same_bits(strided.readout(), plain.readout()));
    CHECK(strided.guards_intact());
  }
}

TEST_CASE("Blocks on any grid round as the whole would, shared or not", "[exchange]") {
  const Tuned tuned(small_buckets());
  Random random(2);
  Problem problem = with_moments(with_fields(every_precision(random, {Grid::size})),
                                 GENERATE(Moments::full, Moments::bfloat16));
  std::erase_if(problem.groups,
                [](const GroupSpec& group) { return group.rule.name() == Lamb::rule_name; });
  const Gradients gradients = random_gradients(random, problem);
  Rig whole(problem);
  whole.step(gradients);
  for (const Parts& parts : all_grids()) {
    CAPTURE(parts);
    const Grid grid(parts, world_rank());
    Rig rig(grid.mine(problem), Sharding{.reduction = Reduction::already_reduced});
    rig.step(grid.mine(gradients));
    CHECK(same_bits(rig.readout(), grid.mine(whole.readout())));
    CHECK(rig.guards_intact());
  }
}

/// A field's cell is reduced among the ranks that hold it, and any other tensor among all.
Gradients reduced_on(const Parts& parts, const RankGradients& gradients, Reduction reduction) {
  Gradients whole = reduced(gradients, reduction);
  for (auto& [name, values] : whole) {
    for (std::size_t cell = 0; Grid::is_field(name) && cell < Grid::size; ++cell) {
      double sum = 0;
      double holders = 0;
      for (int rank = 0; rank < world_size(); ++rank) {
        if (!Grid(parts, rank).holds(cell)) continue;
        sum += gradients[rank].contains(name) ? gradients[rank].at(name)[cell] : 0;
        ++holders;
      }
      values[cell] = reduction == Reduction::mean ? sum / holders : sum;
    }
  }
  return whole;
}

TEST_CASE("A block's gradient is reduced among its holders, and norms count it once",
          "[exchange]") {
  const Unpoisoned unpoisoned;
  const Tuned tuned(small_buckets());
  const auto [sharding, calls] = GENERATE(
      table<Sharding, int>({{Sharding{}, 1},
                            {Sharding{.reduction = Reduction::sum, .overlap = true}, 2},
                            {Sharding{.gpu_aware_mpi = false, .reduce_each_call = true}, 2}}));
  Random random(3);
  const std::vector<std::size_t> sizes{Grid::size, 13};
  const Problem problem =
      with_fields({{random_group(random, "lamb", Lamb{.lr = 0.1}, {"", Type::fp64}, sizes),
                    random_group(random, "narrow", Lamb{.lr = 0.1}, {"", Type::bf16}, sizes),
                    random_group(random, "adam", Adam{.lr = 0.1}, {"", Type::fp64}, sizes)},
                   {.clip_norm = 1, .accumulation = {.calls = calls}}});
  for (const Parts& parts : all_grids()) {
    CAPTURE(parts, describe(sharding), calls);
    const Grid grid(parts, world_rank());
    Problem own = grid.mine(problem);
    if (world_rank() >= parts[0] * parts[1] * parts[2]) {  // the first holder's weights count
      for (double& weight : own.groups[0].tensors[0].weights) weight = 99;
    }
    Reference reference(problem);
    Rig rig(own, sharding);
    for (int call = 0; call < 2; ++call) {
      const RankGradients gradients = random_rank_gradients(random, problem, 1, 0.1);
      reference.step(reduced_on(parts, gradients, sharding.reduction));
      rig.load(grid.mine(gradients[world_rank()]));
      for (const auto& [name, tensor] : rig.tensors) rig.optimizer.gradients_ready({name});
      rig.optimizer.step();
    }
    rig.optimizer.wait_for_weights();

    CHECK(near({rig.optimizer.report().gradient_norm}, {reference.report.gradient_norm}));
    Readout actual;
    Readout expected;
    for (const ReferenceTensor& tensor : reference.tensors) {
      const std::string& name = tensor.spec.name;
      for (const auto& [kind, values] : tensor.state) {
        actual[name + " " + name_of(kind)] = rig.state(name, kind);
        expected[name + " " + name_of(kind)] = values;
      }
      CHECK(rig.weights(name) == round_to(tensor.spec.type, actual[name + " master"]));
    }
    CHECK(near(actual, grid.mine(expected), 1e-5));
  }
}

TEST_CASE("The holders of a block divide its state among them", "[exchange]") {
  const std::int64_t length = 2 * world_size() * detail::default_tuning().chunk_size;
  const int blocks = world_size() % 2 == 0 ? 2 : 1;
  const Piece piece{.global_shape = {blocks * length}, .offsets = {world_rank() % blocks * length}};
  const Rig rig(
      one_group(Adam{}, {{.name = "w", .weights = Values(length), .options = {.piece = piece}}}),
      Sharding{});
  std::int64_t bytes = 0;
  for (const auto& [address, allocation] : library_allocations()) {
    if (allocation.label == "FuseStep::State::arrays") bytes += allocation.bytes;
  }
  CHECK(bytes == 8 * length * blocks / world_size());
}

TEST_CASE("Gaps and partial overlaps raise on all ranks, and name the place", "[exchange]") {
  const std::int64_t ranks = world_size();
  const std::int64_t rank = world_rank();
  const auto refuses = [](const Piece& piece, const std::vector<std::string>& words,
                          Spacing spacing = Spacing::dense, const Sharding& sharding = {}) {
    const Problem problem = one_group(Adam{}, {{.name = "field",
                                                .weights = Values(6),
                                                .options = {.piece = piece},
                                                .shape = {2, 3},
                                                .spacing = spacing}});
    return refused_on_all_ranks([&] { Rig(problem, sharding); }, words);
  };
  CHECK(refuses({{3, 3 * ranks}, 0, {0, 3 * rank}}, {"field", "gap", "index (2, 0)"}));
  CHECK(refuses({{2, 3 * ranks}, 0, {0, 3 * rank + 1}}, {"field", "within the global shape"}));
  CHECK(refuses({{2, 3 * ranks}, 0, {0}}, {"field", "one for each axis"}));
  CHECK(refuses({{2, 3 * ranks}, 1, {0, 3 * rank}}, {"field", "only offsets"}));
  if (ranks == 1) return;
  CHECK(refuses({{2, 6}, 0, {0, 0}}, {"field", "gap", "index (0, 3)"}));
  CHECK(refuses({{2, 5}, 0, {0, rank == 1 ? 2 : 0}}, {"ranks 0 and 1 overlap at index (0, 2)"}));
  CHECK(refuses({{2, 3}, 0, {0, 0}}, {"ranks 0 and 1", "different layouts"},
                rank == 1 ? Spacing::transposed : Spacing::dense));

  const Array mask(Type::fp32, Values(6));
  const TensorOptions options{.piece = Piece{{6}},
                              .step_factor = rank == 0 ? mask.view() : AnyView()};
  const Problem masked =
      one_group(Adam{}, {{.name = "w", .weights = Values(6), .options = options}});
  CHECK(refused_on_all_ranks([&] { Rig(masked, Sharding{}); }, {"ranks 0 and 1", "step_factor"}));
}

}  // namespace
}  // namespace fusestep::test
