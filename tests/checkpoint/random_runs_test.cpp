// SPDX-License-Identifier: Apache-2.0
// Random optimizers on four ranks, through steps, overflows, absent gradients, and restarts on
// other numbers of ranks, against the reference. FUSESTEP_RANDOM_SECONDS goes on for that long.

#include "checkpoint/fixtures.hpp"
#include "exchange/data_parallel.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>

#include <fusestep/config.hpp>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <memory>

namespace fusestep::test {
namespace {

Problem draw_problem(Random& random) {
  Options options{.skip_non_finite = random.chance(0.2),
                  .accumulation = {.calls = 1 + static_cast<std::int64_t>(random.below(3)),
                                   .mean = random.chance(0.5),
                                   .in_gradient_type = random.chance(0.2)},
                  .seed = random.below(1000)};
  if (random.chance(0.5)) options.clip_norm = random.uniform(0.5, 9);
  if (random.chance(0.5)) {
    options.loss_scaling = LossScaling{.initial = 4, .interval = 3, .hysteresis = 2};
  }
  Problem problem = random_problem(random, 120, options);
  if (random.chance(0.2)) {
    problem.groups.push_back(every_coded_kind(random).groups[random.below(4)]);
  }
  if (FUSESTEP_HAS_KOKKOS_KERNELS != 0 && random.chance(0.3)) {
    problem.groups.push_back(random_matrices(
        random, "muon", Muon{.lr = 0.01, .weight_decay = 0.1, .nesterov = random.chance(0.5)},
        all_precisions()[random.below(all_precisions().size())], {{11, 3}, {2, 7}, {3, 2, 5}}));
  }
  for (GroupSpec& group : problem.groups) {
    if (random.chance(0.3))
      group.keep_average({.decay = random.uniform(0, 1), .warmup = random.chance(0.5)});
    if (random.chance(0.3) && group.options.schedule.total_steps > 0)
      group.options.schedule.stable_steps = 2;
    if (group.name.ends_with("stochastic")) group.options.moments = Moments::bfloat16;
  }
  return problem;
}

bool adds_decay_to_gradient(const Rule& rule) {
  return rule.name() == Sgd::rule_name ||
         (rule.name() == Adam::rule_name && !rule.as<Adam>().decoupled_decay);
}

/// One seed's run. Every rank draws the same numbers. Only the first few ranks hold the optimizer.
/// Rank 0 is always among them, and checks the results.
class RandomRun {
 public:
  RandomRun(std::uint64_t seed, std::string path)
      : random_(seed), problem_(draw_problem(random_)), path_(std::move(path)) {
    move_to_other_ranks(problem_);
  }

  Verdict next() {
    if (random_.chance(0.25)) {
      restart();
    } else {
      step();
    }
    const Verdict verdict = takes_part() ? twin_->compare() : Verdict{};
    return world_rank() == 0 ? verdict : Verdict{};
  }

 private:
  [[nodiscard]] bool takes_part() const { return world_rank() < ranks_; }

  void move_to_other_ranks(const Problem& problem) {
    ranks_ = 1 + static_cast<int>(random_.below(world_size()));
    Sharding sharding{.reduction = static_cast<Reduction>(random_.below(3)),
                      .ranks_per_node = ranks_ == 4 && random_.chance(0.5) ? 2 : 0,
                      .gpu_aware_mpi = random_.chance(0.5),
                      .overlap = random_.chance(0.3) && !device_memory_is_poisoned(),
                      .reduce_each_call = random_.chance(0.4)};
    // The reference does not round each rank's window apart.
    if (problem_.options.accumulation.in_gradient_type) {
      sharding.reduction = Reduction::already_reduced;
    }
    reduction_ = sharding.reduction;
    const bool is_sharded = random_.chance(0.5) || ranks_ > 1;
    const Tuned tuned({.chunk_size = 16 * (1 + static_cast<std::int64_t>(random_.below(3))),
                       .gpu_walk_team = random_.chance(0.1) ? 1 : 0,
                       .bucket = 500,
                       .node_of_rank = [size = 1 + random_.below(3)](int rank) {
                         return rank / static_cast<int>(size);
                       }});

    MPI_Comm_split(MPI_COMM_WORLD, takes_part() ? 0 : 1, 0, &sharding.comm);
    auto next = is_sharded && takes_part() ? std::make_unique<Twin>(problem, sharding)
                                           : std::make_unique<Twin>(problem);
    MPI_Comm_free(&sharding.comm);
    if (twin_) next->succeed(*twin_);
    twin_ = std::move(next);
  }

  void restart() {
    if (takes_part()) save(twin_->optimizer, path_);
    MPI_Barrier(MPI_COMM_WORLD);
    if (random_.chance(0.2)) return;  // the live run goes on from its folded window
    move_to_other_ranks(disguised(problem_));
    if (takes_part()) load(twin_->optimizer, path_, files_settings);
  }

  /// A sum that nearly cancels would be all rounding, which Adam and Lion turn into a whole step.
  /// So an element keeps its sign over the ranks and the window. Where decay is added to the
  /// gradient, that is the weight's sign, which only rank 0 is sure to know.
  void draw_signs() {
    signs_ = random_gradients(random_, problem_);
    for (const ReferenceTensor& tensor : twin_->reference.tensors) {
      if (!adds_decay_to_gradient(twin_->reference.group(tensor.group).rule)) continue;
      Values& signs = signs_.at(tensor.spec.name) = tensor.state.at(State::master);
      MPI_Bcast(signs.data(), static_cast<int>(signs.size()), MPI_DOUBLE, 0, MPI_COMM_WORLD);
    }
  }

  RankGradients draw_gradients() {
    if (twin_->reference.report.window_calls == 0) draw_signs();
    RankGradients gradients(reduction_ == Reduction::already_reduced ? 1 : ranks_);
    for (Gradients& of_rank : gradients) {
      of_rank = random_gradients(random_, problem_, 1, 0.25);
      for (auto& [name, values] : of_rank) {
        for (std::size_t i = 0; i < values.size(); ++i) {
          values[i] = std::copysign(values[i], signs_.at(name)[i]);
        }
      }
    }
    return gradients;
  }

  void step() {
    const Options& options = problem_.options;
    const bool measures = options.clip_norm || options.loss_scaling || options.skip_non_finite;
    RankGradients gradients = draw_gradients();
    for (auto& [name, values] : gradients[random_.below(gradients.size())]) {
      if (measures && !values.empty() && random_.chance(0.02)) {
        values[random_.below(values.size())] = random_.chance(0.5) ? infinity : not_a_number;
      }
    }
    Call call{.gradient_multiplier = random_.uniform(0.5, 2),
              .last_in_window = random_.chance(0.2),
              .overflow = random_.chance(0.05)};
    call.veto = measures && call.last_in_window && random_.chance(0.2);

    const Gradients total = reduced(gradients, reduction_);
    if (takes_part()) {
      twin_->step_library(gradients[world_rank() % gradients.size()], call);
      twin_->optimizer.wait_for_weights();
      twin_->step_reference(total, call);
    } else {
      twin_->reference.step(total, call);
    }
  }

  Random random_;
  Problem problem_;
  std::string path_;
  int ranks_ = 1;
  Reduction reduction_{};
  Gradients signs_;
  std::unique_ptr<Twin> twin_;
};

}  // namespace

TEST_CASE("random runs with restarts on other ranks follow the reference") {
  const Scratch scratch;
  std::string path = scratch / "run.h5";
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  const char* seconds = std::getenv("FUSESTEP_RANDOM_SECONDS");
  const double end = MPI_Wtime() + (seconds == nullptr ? 0 : std::strtod(seconds, nullptr));

  const char* first = std::getenv("FUSESTEP_RANDOM_SEED");
  std::uint64_t seed = first == nullptr ? 0 : std::strtoull(first, nullptr, 10);
  for (int goes_on = 1; goes_on != 0; MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
    RandomRun run(seed, path);
    for (int event = 0; event < 16; ++event) {
      CAPTURE(seed, event);
      REQUIRE(run.next());
    }
    goes_on = ++seed < 10 || MPI_Wtime() < end ? 1 : 0;
  }
  if (seconds != nullptr && world_rank() == 0) std::cout << "the next seed is " << seed << '\n';
}

}  // namespace fusestep::test
