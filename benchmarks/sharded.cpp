// SPDX-License-Identifier: Apache-2.0
#include "limit.hpp"
#include "model.hpp"
#include "sections.hpp"

#include "plan/range.hpp"

#include <fusestep/fusestep.hpp>

#include <mpi.h>

#include <algorithm>
#include <vector>

namespace bench {
namespace {

using fusestep::detail::divide_up;
using fusestep::detail::Range;

constexpr std::int64_t bucket = 1 << 18;

/// The least that a sharded step must communicate, on flat arrays in host memory.
class BareExchange {
 public:
  explicit BareExchange(std::int64_t size)
      : all_{.end = size},
        gradients_(static_cast<std::size_t>(size), 0.01F),
        weights_(gradients_),
        incoming_(bucket) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    sum_ = host_.allocate("bench::sum", own().size() * std::int64_t{sizeof(float)});
  }

  [[nodiscard]] Range own() const { return all_.part(rank_, ranks_); }

  void exchange_and_sum() {
    for_each_hop([&](std::int64_t round, int distance, int to, int from) {
      const Range sent = all_.part(to, ranks_).slice(round, bucket);
      const Range kept = own().slice(round, bucket);
      swap(gradients_.data(), sent, to, incoming_.data(), {.end = kept.size()}, from);
      float* sum = reinterpret_cast<float*>(sum_.get()) + (kept.begin - own().begin);
      const float* before = distance == 1 ? gradients_.data() + kept.begin : sum;
      std::transform(before, before + kept.size(), incoming_.begin(), sum, std::plus<>());
    });
  }

  void gather_pairwise() {
    for_each_hop([&](std::int64_t round, int /*distance*/, int to, int from) {
      swap(weights_.data(), own().slice(round, bucket), to, weights_.data(),
           all_.part(from, ranks_).slice(round, bucket), from);
    });
  }

  void gather_collectively() {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, weights_.data(),
                  static_cast<int>(all_.size() / ranks_), MPI_FLOAT, MPI_COMM_WORLD);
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
  std::vector<float> gradients_, weights_, incoming_;
  fusestep::detail::Device host_{Kokkos::DefaultHostExecutionSpace{}};
  fusestep::detail::Buffer sum_ = fusestep::detail::no_buffer();
};

void settle() {
  Kokkos::fence("bench::settle");
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace

void time_sharding(Results& results, int rounds) {
  const Model model(gpt2_small());
  BareExchange bare(total(model.sizes));
  const Model share({bare.own().size()});
  const Limit limit(share);

  const auto against_parts = [&](const std::string& name, const fusestep::Rule& rule,
                                 fusestep::Transport transport, const std::vector<Pass>& passes) {
    fusestep::Optimizer optimizer(Space{}, {model.group(rule)}, {},
                                  {.comm = MPI_COMM_WORLD, .transport = transport});
    std::vector<std::function<void()>> contenders = limit.variants(passes);
    contenders.insert(contenders.begin(),
                      {[&] { optimizer.step(); }, [&] { bare.exchange_and_sum(); },
                       [&] { bare.gather_pairwise(); }, [&] { bare.gather_collectively(); }});
    const auto times = interleave(contenders, rounds, settle);
    results.add("GPT-2 small, sharded " + name, times[0], "the sum of its bare parts",
                times[1] + sum_of_faster(std::span(times).subspan(2)));
  };
  using fusestep::Transport;
  against_parts("AdamW", adamw, Transport::pairwise, {Pass::two_moments});
  against_parts("LAMB", lamb, Transport::pairwise, {Pass::lamb_direction, Pass::lamb_update});
  against_parts("AdamW, MPI's collectives", adamw, Transport::collectives, {Pass::two_moments});

  fusestep::Optimizer sharded(Space{}, {model.group(lamb)}, {}, {.comm = MPI_COMM_WORLD});
  fusestep::Optimizer whole(Space{}, {model.group(lamb)});
  std::vector<float> zeros(static_cast<std::size_t>(total(model.sizes)));
  const auto times =
      interleave({[&] { sharded.step(); }, [&] { bare.all_reduce(zeros); }, [&] { whole.step(); }},
                 rounds, settle);
  results.add("GPT-2 small, sharded LAMB", times[0], "all-reduce and unsharded step",
              times[1] + times[2]);
}

}  // namespace bench
