// SPDX-License-Identifier: Apache-2.0
#include "limit.hpp"
#include "model.hpp"
#include "sections.hpp"

#include "plan/range.hpp"

#include <fusestep/fusestep.hpp>

#include <mpi.h>

#include <algorithm>
#include <array>
#include <vector>

namespace bench {
namespace {

using fusestep::detail::divide_up;
using fusestep::detail::Range;

constexpr std::int64_t bucket = 1 << 18;

/// The least that a sharded step must communicate, on flat arrays in host memory.
class BareExchange {
 public:
  /// The arrays lie on huge pages, as the library's do and as it moves the caller's.
  explicit BareExchange(std::int64_t size) : all_{.end = size}, incoming_(bucket) {
    memory_ = host_.allocate("bench::flat", 2 * size * std::int64_t{sizeof(float)});
    gradients_ = reinterpret_cast<float*>(memory_.get());
    weights_ = gradients_ + size;
    std::fill_n(gradients_, 2 * size, 0.01F);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    sum_ = host_.allocate("bench::sum", own().size() * std::int64_t{sizeof(float)});
  }

  [[nodiscard]] Range own() const { return all_.part(rank_, ranks_); }

  void exchange_and_sum() {
    for_each_hop([&](std::int64_t round, int distance, int to, int from) {
      const Range sent = all_.part(to, ranks_).slice(round, bucket);
      const Range kept = own().slice(round, bucket);
      swap(gradients_, sent, to, incoming_.data(), {.end = kept.size()}, from);
      float* sum = reinterpret_cast<float*>(sum_.get()) + (kept.begin - own().begin);
      const float* before = distance == 1 ? gradients_ + kept.begin : sum;
      std::transform(before, before + kept.size(), incoming_.begin(), sum, std::plus<>());
    });
  }

  void gather_pairwise() {
    for_each_hop([&](std::int64_t round, int /*distance*/, int to, int from) {
      swap(weights_, own().slice(round, bucket), to, weights_,
           all_.part(from, ranks_).slice(round, bucket), from);
    });
  }

  void gather_collectively() {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, weights_, static_cast<int>(all_.size() / ranks_),
                  MPI_FLOAT, MPI_COMM_WORLD);
  }

  /// Sums zeros, so that the values stay finite however often it runs.
  void all_reduce(std::vector<float>& zeros) const {
    for (std::int64_t round = 0; round < divide_up(all_.size(), bucket); ++round) {
      const Range part = all_.slice(round, bucket);
      MPI_Allreduce(MPI_IN_PLACE, zeros.data() + part.begin, static_cast<int>(part.size()),
                    MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
  }

 private:
  template <class Hop>
  void for_each_hop(const Hop& hop) const {
    for (std::int64_t round = 0; round < divide_up(divide_up(all_.size(), ranks_), bucket);
         ++round) {
      for (int distance = 1; distance < ranks_; ++distance) {
        hop(round, distance, (rank_ + distance) % ranks_, (rank_ + ranks_ - distance) % ranks_);
      }
    }
  }

  static void swap(const float* source, Range sent, int to, float* target, Range received,
                   int from) {
    MPI_Sendrecv(source + sent.begin, static_cast<int>(sent.size()), MPI_FLOAT, to, 0,
                 target + received.begin, static_cast<int>(received.size()), MPI_FLOAT, from, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }

  int rank_ = 0;
  int ranks_ = 1;
  Range all_;
  float* gradients_ = nullptr;
  float* weights_ = nullptr;
  std::vector<float> incoming_;
  fusestep::detail::Device host_{Kokkos::DefaultHostExecutionSpace{}};
  fusestep::detail::Buffer memory_{};
  fusestep::detail::Buffer sum_{};
};

void settle() {
  Kokkos::fence("bench::settle");
  MPI_Barrier(MPI_COMM_WORLD);
}

void against_parts(Results& results, const Effort& effort, const std::string& name,
                   const fusestep::Group& group, const fusestep::Sharding& sharding,
                   const std::vector<Pass>& passes) {
  BareExchange bare(total(gpt2_small(effort.shrink)));
  const Model share({bare.own().size()});
  const Limit limit(share);
  fusestep::Optimizer optimizer(Space{}, {group}, {}, sharding);
  std::vector<std::function<void()>> contenders = limit.variants(passes);
  contenders.insert(contenders.begin(),
                    {[&] { optimizer.step(); }, [&] { bare.exchange_and_sum(); },
                     [&] { bare.gather_pairwise(); }, [&] { bare.gather_collectively(); }});
  const auto times = interleave(contenders, effort.rounds, settle);
  const Series gather = sum_of_fastest(std::span(times).subspan(2, 2), 2);
  const Series update = sum_of_fastest(std::span(times).subspan(4), Limit::ways.size());
  results.add("GPT-2 small, sharded " + name, times[0], "the sum of its bare parts",
              times[1] + update + gather);
}

}  // namespace

void time_separate_views(Results& results, const Effort& effort) {
  const Model model(gpt2_small(effort.shrink));
  const fusestep::Sharding world{.comm = MPI_COMM_WORLD};
  against_parts(results, effort, "AdamW", model.group(adamw), world, {Pass::two_moments});
  against_parts(results, effort, "LAMB", model.group(lamb), world,
                {Pass::lamb_direction, Pass::lamb_update});
}

void time_against_all_reduce(Results& results, const Effort& effort) {
  const Model model(gpt2_small(effort.shrink));
  const BareExchange bare(total(model.sizes));
  fusestep::Optimizer sharded(Space{}, {model.group(lamb)}, {}, {.comm = MPI_COMM_WORLD});
  fusestep::Optimizer whole(Space{}, {model.group(lamb)});
  std::vector<float> zeros(static_cast<std::size_t>(total(model.sizes)));
  const auto times =
      interleave({[&] { sharded.step(); }, [&] { bare.all_reduce(zeros); }, [&] { whole.step(); }},
                 effort.rounds, settle);
  results.add("GPT-2 small, sharded LAMB", times[0], "all-reduce and unsharded step",
              times[1] + times[2]);
}

}  // namespace bench
