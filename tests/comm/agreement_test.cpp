// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "support/tuned.hpp"

#include <fusestep/fusestep.h>

#include <catch2/catch_test_macros.hpp>

#include <functional>

namespace fusestep::test {
namespace {

using Words = std::vector<std::string>;

bool on_last_rank() { return world_rank() == world_size() - 1; }
std::string last_rank() { return "rank " + std::to_string(world_size() - 1); }

Problem agreed_problem() {
  return {{{"layers",
            Adam{.lr = 0.1},
            {{"first", Values(6, 1)}, {"second", Values(6, 1), Type::bf16}}}},
          {.clip_norm = 100, .loss_scaling = LossScaling{.initial = 1}}};
}

const Gradients unit_gradients{{"first", Values(6, 1)}, {"second", Values(6, 1)}};

/// What the last rank alone builds differently.
using Change = std::function<void(Problem&, std::vector<TensorSpec>&, Sharding&)>;

Verdict refuses_to_build(const Change& change, Words words) {
  Problem problem = agreed_problem();
  Sharding sharding;
  if (on_last_rank()) change(problem, problem.groups[0].tensors, sharding);
  words.push_back(last_rank());
  return refused_on_all_ranks([&] { Rig(problem, sharding); }, words);
}

#define ON_LAST_RANK(change)                                                               \
  []([[maybe_unused]] Problem& problem, [[maybe_unused]] std::vector<TensorSpec>& tensors, \
     [[maybe_unused]] Sharding& sharding) { change; }

TEST_CASE("Ranks that disagree raise one error, naming the rank and the difference", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  CHECK(refuses_to_build(ON_LAST_RANK(tensors.pop_back()), {"tensor"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].name = "other"), {"second", "other"}));
  CHECK(refuses_to_build(ON_LAST_RANK(std::swap(tensors[0], tensors[1])), {"first", "second"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].weights.resize(47)), {"second", "47"}));
  CHECK(refuses_to_build(ON_LAST_RANK((tensors[1].shape = {2, 3})), {"second"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].type = Type::fp16), {"second"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].fp32_gradient = true), {"second"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].options.use_weight_decay = false), {"second"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.groups.clear()), {}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.groups[0].rule = Lion{}), {"layers"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.groups[0].rule = Adam{.lr = 0.1 + 1e-15}), {"lr"}));
  CHECK(
      refuses_to_build(ON_LAST_RANK(problem.groups[0].options.master = Master::none), {"master"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.groups[0].options.upper_bound = 9), {"upper_bound"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.options.clip_norm.reset()), {"clip_norm"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.options.loss_scaling->interval = 5), {"interval"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.options.accumulation.calls = 2), {"calls"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.options.seed = 1), {"seed"}));
  CHECK(refuses_to_build(ON_LAST_RANK(sharding.reduction = Reduction::sum), {"reduction"}));
  CHECK(refuses_to_build(ON_LAST_RANK(sharding.ranks_per_node = 1), {"ranks_per_node"}));
  CHECK(refuses_to_build(ON_LAST_RANK(sharding.broadcast_weights = false), {"broadcast_weights"}));
  CHECK(refuses_to_build(ON_LAST_RANK(sharding.transport = Transport::nccl), {"transport"}));
}

TEST_CASE("Ranks must hold a replicated tensor's elements in one order", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const AnyView weight = on_last_rank()
                             ? AnyView(Kokkos::View<float**, Kokkos::LayoutLeft>("w", 2, 3))
                             : AnyView(Kokkos::View<float**, Kokkos::LayoutRight>("w", 2, 3));
  const Group group = Group("group", Adam{}).add("matrix", weight, {});
  CHECK(refused_on_all_ranks(
      [&] { Optimizer(Kokkos::DefaultExecutionSpace(), {group}, {}, on_world()); },
      {"matrix", last_rank()}));
}

TEST_CASE("A bad description on one rank raises one error on all", "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  CHECK(refuses_to_build(ON_LAST_RANK(problem.groups[0].rule = Adam{.eps = -1}), {"eps"}));
  CHECK(refuses_to_build(ON_LAST_RANK(problem.options.clip_norm = not_a_number), {"clip_norm"}));
  CHECK(refuses_to_build(ON_LAST_RANK(tensors[1].name = "first"), {"first"}));
  CHECK(refuses_to_build(ON_LAST_RANK(sharding.ranks_per_node = -5), {"ranks_per_node"}));
}

TEST_CASE("Bad sharding options are refused", "[exchange]") {
  const auto refuses = [](const Sharding& sharding, const Words& words) {
    return refused_on_all_ranks([&] { Rig(Problem{}, sharding); }, words);
  };
  CHECK(refuses({.ranks_per_node = world_size() + 1}, {"ranks_per_node"}));
  if (world_size() > 2) CHECK(refuses({.ranks_per_node = world_size() - 1}, {"ranks_per_node"}));
  CHECK(refuses({.clip_before_reduction = true}, {"clip_norm"}));
  CHECK(refused([] { Optimizer(Kokkos::DefaultExecutionSpace(), {}, {}, Sharding{}); }, {"comm"}));
}

TEST_CASE("A bad or differing call on one rank raises one error on all, and changes nothing",
          "[exchange]") {
  if (world_size() == 1) SKIP("needs two ranks");
  const Tuned tuned({.chunk_size = 1});
  Rig rig(agreed_problem(), Sharding{});
  Optimizer& o = rig.optimizer;
  rig.step(unit_gradients);
  const Readout before = rig.readout_with_report();
  const bool last = on_last_rank();
  const auto refuses = [](const std::function<void()>& call, const std::string& word) {
    return refused_on_all_ranks(call, {word, last_rank()});
  };
  const Array state(Type::fp32, Values(last ? 5 : 6));

  CHECK(refuses([&] { o.step({.gradient_multiplier = last ? not_a_number : 1}); }, "multiplier"));
  CHECK(refuses([&] { o.step({.gradient_multiplier = last ? 2.0 : 1.0}); }, "multiplier"));
  CHECK(refuses([&] { o.step({.overflow = last ? state.view() : AnyView()}); }, "overflow"));
  CHECK(refuses([&] { o.set_learning_rate("layers", last ? -1 : 1); }, "lr"));
  CHECK(refuses([&] { o.set_learning_rate("layers", last ? 2 : 1); }, "lr"));
  CHECK(refuses([&] { o.set_rule("layers", Adam{.beta1 = last ? 0.5 : 0.6}); }, "beta1"));
  CHECK(
      refuses([&] { o.set_group_options("layers", {.upper_bound = last ? 0.5 : 0.6}); }, "bound"));
  CHECK(refuses([&] { o.set_clip_norm(last ? 2 : 1); }, "clip_norm"));
  CHECK(refuses([&] { o.set_loss_scale(last ? 2 : 4); }, "scale"));
  CHECK(refuses([&] { o.set_steps(last ? 47 : 1); }, "47"));
  CHECK(refuses([&] { o.set_step_count("first", last ? 47 : 1); }, "47"));
  CHECK(refuses([&] { o.reset_state(last ? "nobody" : "first"); }, "nobody"));
  CHECK(refuses([&] { o.reset_state(last ? "second" : "first"); }, "second"));
  CHECK(refuses([&] { o.read_state("first", State::master, state.view()); }, "first"));
  CHECK(refuses([&] { o.write_state("first", State::master, state.view()); }, "first"));
  CHECK(
      refuses([&] { o.add_group(Group("new", Lion{}).add("third", state.view(), {})); }, "third"));
  CHECK(refuses([&] { last ? o.set_clip_norm(1) : o.step(); }, "clip_norm"));
  CHECK(refuses([&] { last ? o.measure() : o.step(); }, "measure"));
  CHECK(refuses([&] { last ? o.apply() : o.step(); }, "apply"));
  CHECK(same_bits(rig.readout_with_report(), before));

  o.measure();
  CHECK(refuses([&] { o.apply({.gradient_norm = last ? 1e3 : 2e3}); }, "gradient_norm"));
  o.apply();
  CHECK(near(rig.weights("first"), Values(6, 0.8)));
}

TEST_CASE("An argument that the C interface refuses on one rank fails on all", "[exchange]") {
  const bool last = on_last_rank();
  const auto fails = [&](fusestep_status status, const std::string& word) {
    return mentions(status == FUSESTEP_ERROR ? fusestep_last_error() : "",
                    {word, last ? word : last_rank()});
  };
  fusestep_sharding sharding = fusestep_default_sharding();
  sharding.comm = MPI_Comm_c2f(MPI_COMM_WORLD);
  fusestep_options options = fusestep_default_options();
  options.device_id = last ? -2 : -1;
  fusestep_optimizer* optimizer = nullptr;
  CHECK(fails(fusestep_create(&optimizer, nullptr, 0, &options, &sharding), "device_id"));
  REQUIRE(fusestep_create(&optimizer, nullptr, 0, nullptr, &sharding) == FUSESTEP_OK);

  const fusestep_step_options uninitialised{};
  CHECK(fails(fusestep_step(optimizer, last ? &uninitialised : nullptr), "kind"));
  CHECK(fails(last ? fusestep_add_group(optimizer, nullptr) : fusestep_step(optimizer, nullptr),
              "null"));
  CHECK(fusestep_step(optimizer, nullptr) == FUSESTEP_OK);
  fusestep_destroy(optimizer);
}

TEST_CASE("Optimizers and the caller's own messages do not disturb each other", "[exchange]") {
  const Tuned tuned({.chunk_size = 1, .bucket = 2});
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() % 2, 0, &half);
  // This would swallow any message that the library sent on the caller's communicator.
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);

  const Problem problem = one_group(Lion{.beta2 = 0}, {{"w", Values(9)}}, {.clip_norm = infinity});
  Rig first(problem, Sharding{.reduction = Reduction::sum});
  Rig second(problem, Sharding{.reduction = Reduction::sum});
  Rig apart(problem, Sharding{.comm = half, .reduction = Reduction::sum});
  int half_size = 0;
  MPI_Comm_size(half, &half_size);
  MPI_Comm_free(&half);  // the optimizer has its own copy

  first.load({{"w", Values(9, 1)}});
  first.optimizer.measure();
  second.step({{"w", Values(9, 2)}});
  for (int step = 0; step <= world_rank() % 2; ++step) apart.step({{"w", Values(9, 3)}});
  first.optimizer.apply();
  CHECK(first.first_moment("w") == Values(9, world_size()));
  CHECK(second.first_moment("w") == Values(9, 2 * world_size()));
  CHECK(apart.first_moment("w") == Values(9, 3 * half_size));

  const int sent = 47;
  MPI_Send(&sent, 1, MPI_INT, (world_rank() + 1) % world_size(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(received == sent);
}

}  // namespace
}  // namespace fusestep::test
