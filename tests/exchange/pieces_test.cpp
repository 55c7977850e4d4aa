// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "support/custom_rules.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <utility>

namespace fusestep::test {
namespace {

constexpr std::int64_t rows = 22;
constexpr std::int64_t columns = 3;

/// Where a rank's rows begin and end. Ranks 0 to 3 hold 20, 0, 2 and 0 rows, and rank 0 holds the
/// tensor's last rows.
std::pair<std::int64_t, std::int64_t> rows_of(int rank) {
  if (world_size() == 1) return {0, rows};
  if (rank == 0) return {2, rows};
  return {0, rank == std::min(2, world_size() - 1) ? 2 : 0};
}

bool is_divided(const std::string& name) { return name.ends_with(".0"); }

/// This rank's part of a tensor's values.
Values mine(const std::string& name, const Values& whole) {
  if (!is_divided(name)) return whole;
  const auto [first, end] = rows_of(world_rank());
  return {whole.begin() + first * columns, whole.begin() + end * columns};
}

/// Also takes Gradients, which is the same type.
Readout mine(Readout arrays) {
  for (auto& [name, values] : arrays) {
    if (values.size() == rows * columns) values = mine(name.substr(0, name.find(' ')), values);
  }
  return arrays;
}

/// The first tensor of each group is divided among the ranks; the others are replicated.
Problem mine(Problem problem) {
  const auto [first, end] = rows_of(world_rank());
  for (GroupSpec& group : problem.groups) {
    TensorSpec& tensor = group.tensors[0];
    tensor.weights = mine(tensor.name, tensor.weights);
    tensor.shape = {end - first, columns};
    tensor.options.piece = Piece{.global_shape = {rows, columns}, .offset = first};
  }
  return problem;
}

TEST_CASE("Pieces are neither broadcast nor reduced, and round as the whole would", "[exchange]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 7});
  Random random(1);
  Problem problem = every_precision(random, {rows * columns}, {.accumulation = {GENERATE(1, 2)}});
  std::erase_if(problem.groups,
                [](const GroupSpec& group) { return group.rule.name() == Lamb::rule_name; });
  Rig whole(problem);
  Rig divided(mine(problem), Sharding{});
  for (int call = 0; call < 4; ++call) {
    const Gradients gradients = random_gradients(random, problem, 1, 0.2);
    whole.step(gradients);
    divided.step(mine(gradients));
  }
  CHECK(same_bits(divided.readout(), mine(whole.readout())));
}

TEST_CASE("Norms span all pieces and count replicated tensors once", "[exchange]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 7});
  Random random(2);
  const std::vector<std::size_t> sizes{rows * columns, 13};
  const Problem problem{{random_group(random, "lamb", all_rules()[4], {"", Type::fp64}, sizes),
                         random_group(random, "narrow", Lamb{.lr = 0.1}, {"", Type::bf16}, sizes),
                         random_group(random, "adam", all_rules()[0], {"", Type::fp32}, sizes)},
                        {.clip_norm = 1}};
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    Reference reference(problem);
    Rig divided(mine(problem), sharding);
    for (int step = 0; step < 2; ++step) {
      // A divided tensor has one gradient, of which each rank holds a part.
      RankGradients gradients = random_rank_gradients(random, problem);
      for (Gradients& of_rank : gradients) {
        for (auto& [name, values] : of_rank) {
          if (is_divided(name)) values = gradients[0].at(name);
        }
      }
      reference.step(reduced(gradients, Reduction::mean));
      divided.step(mine(gradients[world_rank()]));
    }

    const Report report = divided.optimizer.report();
    CHECK(near({report.gradient_norm}, {reference.report.gradient_norm}));
    for (const TrustRatio& trust : report.trust_ratios) {
      CHECK(near({trust.ratio}, {reference.tensor(trust.tensor).trust_ratio->ratio}));
    }
    Readout actual;
    Readout expected;
    for (const ReferenceTensor& tensor : reference.tensors) {
      for (const auto& [kind, values] : tensor.state) {
        const std::string key = tensor.spec.name + " " + name_of(kind);
        actual[key] = divided.state(tensor.spec.name, kind);
        expected[key] = mine(tensor.spec.name, values);
      }
    }
    CHECK(near(actual, expected, 1e-5));
  }
}

TEST_CASE("Sums over rows and columns span all pieces and shards", "[exchange]") {
  const Tuned tuned({.chunk_size = 4, .bucket = 7});
  Random random(3);
  const Problem problem{{random_matrices(random, "w", adafactor(), {"", Type::fp64},
                                         {{rows, columns}, {5, 9}, {13}})}};
  Rig whole(problem);
  Rig divided(mine(problem), Sharding{.reduction = Reduction::already_reduced});
  for (int step = 0; step < 3; ++step) {
    const Gradients gradients = random_gradients(random, problem, 1, 0.2);
    whole.step(gradients);
    divided.step(mine(gradients));
  }
  CHECK(near(divided.readout(), mine(whole.readout()), 1e-13));
}

TEST_CASE("What happens in one piece happens to the whole tensor", "[exchange]") {
  const Values ones(rows * columns, 1);
  const Problem problem = mine(
      one_group(Adam{.lr = 0.1, .weight_decay = 1}, {{"w.0", ones}}, {.skip_non_finite = true}));
  for (const Sharding& sharding : all_layouts()) {
    CAPTURE(describe(sharding));
    Rig rig(problem, sharding);
    Gradients gradients{{"w.0", ones}};
    gradients["w.0"][0] = infinity;
    rig.step(mine(gradients));
    CHECK(rig.optimizer.report().non_finite_tensor.value_or("none") == "w.0");
    CHECK(rig.weights("w.0") == mine("w.0", ones));

    // Where the gradient is absent it counts as zero, so only the decay acts.
    rig.step(world_rank() == 0 ? mine(Gradients{{"w.0", ones}}) : Gradients{});
    CHECK(rig.optimizer.step_count("w.0") == 1);
    CHECK(
        near(rig.weights("w.0"), mine("w.0", Values(ones.size(), world_rank() == 0 ? 0.8 : 0.9))));
  }
}

TEST_CASE("Pieces that do not cover the tensor once are refused on all ranks", "[exchange]") {
  const std::int64_t ranks = world_size();
  const std::int64_t rank = world_rank();
  const bool last = rank == ranks - 1;
  const auto refuses = [](const std::optional<Piece>& piece) {
    const Problem problem = one_group(
        Adam{},
        {{.name = "field", .weights = Values(6), .options = {.piece = piece}, .shape = {2, 3}}});
    return refused_on_all_ranks([&] { Rig(problem, Sharding{}); }, {"field"});
  };
  CHECK(refuses(Piece{{2 * ranks + 1, 3}, 2 * rank}));               // a gap
  CHECK(refuses(Piece{{2 * ranks, 3}, 2 * rank - (last ? 1 : 0)}));  // an overlap and a gap
  CHECK(refuses(Piece{{2 * ranks, 3}, 2 * rank + (last ? 1 : 0)}));  // past the end
  CHECK(refuses(Piece{{2 * ranks, last ? 4 : 3}, 2 * rank}));
  CHECK(refuses(Piece{{2 * ranks}, 2 * rank}));
  if (ranks > 1) {
    CHECK(refuses(last ? std::nullopt : std::optional(Piece{{2 * ranks, 3}, 2 * rank})));
  }
}

}  // namespace
}  // namespace fusestep::test
