// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"
#include "support/ranks.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

// These run on four ranks.

namespace fusestep::test {
namespace {

#if FUSESTEP_HAS_LAPACK

TEST_CASE_METHOD(Shared, "stacks and blocks are divided among ranks, and resume on any number") {
  const Tuned tuned({.chunk_size = 16});
  const Rule rule =
      GENERATE(Rule(Soap{.precondition_frequency = 2, .max_block_size = 4}), Rule(Muon{}));
  Random random(1);
  problem = {
      {random_matrices(random, "w", rule, all_precisions()[0], {{15, 8}, {6, 4, 4}, {3, 3}})}};
  problem.groups[0].tensors[1].options.matrices = Matrices::stack;
  Rig whole(problem);
  for (const int ranks : {4, 3, 1, 2, 4}) {
    const Gradients gradients = random_gradients(random, problem);
    whole.step(gradients);
    on_first(ranks, [&](MPI_Comm comm) {
      Rig rig(problem, Sharding{.comm = comm, .reduction = Reduction::already_reduced});
      if (whole.optimizer.report().steps > 1) load(rig.optimizer, path);
      rig.step(gradients);
      CHECK(same_bits(rig.readout(), whole.readout()));
      save(rig.optimizer, path);
    });
  }
}

TEST_CASE_METHOD(Shared, "a file says whether three axes are a filter, and how SOAP cuts it") {
  Random random(2);
  problem = {{random_matrices(random, "w", Soap{}, all_precisions()[0], {{2, 2, 2}})}};
  const Gradients gradients = random_gradients(random, problem);
  Rig filter(problem, Sharding{});
  filter.step(gradients);
  save(filter.optimizer, path);
  Matrices& matrices = problem.groups[0].tensors[0].options.matrices;

  matrices = Matrices::automatic;
  Rig unsaid(problem, Sharding{});
  load(unsaid.optimizer, path);
  unsaid.step(gradients);
  filter.step(gradients);
  CHECK(same_bits(unsaid.weights("w.0"), filter.weights("w.0")));

  matrices = Matrices::stack;
  Rig stack(problem, Sharding{});
  CHECK(refused_on_all_ranks([&] { load(stack.optimizer, path); }, {"matrices", "stack"}));

  matrices = Matrices::filter;
  problem.groups[0].rule = Soap{.max_block_size = 2};
  Rig cut(problem, Sharding{});
  CHECK(refused_on_all_ranks([&] { load(cut.optimizer, path); }, {"max_block_size", "1024"}));
}

#endif

}  // namespace
}  // namespace fusestep::test
