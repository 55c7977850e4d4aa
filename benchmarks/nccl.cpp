// SPDX-License-Identifier: Apache-2.0
// A sharded step beside the two collectives that it cannot do without.

#include "race.hpp"
#include "sections.hpp"

#include "backend/runtime.hpp"

#include <mpi.h>
#if FUSESTEP_HIP
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include <iostream>
#include <string>

namespace bench {
namespace {

/// The other ranks would wait for ever for one that only raised an error.
void abort_unless_done(ncclResult_t result) {
  if (result == ncclSuccess) return;
  std::cerr << "fusestep-bench: NCCL failed: " << ncclGetErrorString(result) << '\n';
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/// One reduce-scatter in fp32 and one all-gather, each in place on a whole flat array.
class BareNccl {
 public:
  explicit BareNccl(std::int64_t weights) {
    int ranks = 1;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    // NCCL is fastest if every share starts on a 16-byte boundary.
    share_ = static_cast<std::size_t>(fusestep::detail::divide_up(weights, 8 * ranks) * 8);
    numbers_ = Kokkos::View<float*>("bench::flat", share_ * ranks);
    ncclUniqueId id{};
    if (rank_ == 0) abort_unless_done(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    abort_unless_done(ncclCommInitRank(&comm_, ranks, id, rank_));
  }
  BareNccl(const BareNccl&) = delete;
  BareNccl& operator=(const BareNccl&) = delete;
  ~BareNccl() { ncclCommAbort(comm_); }

  void run(std::size_t weight_bytes) const {
#if FUSESTEP_HIP
    using NcclStream = hipStream_t;
#else
    using NcclStream = cudaStream_t;
#endif
    const auto stream = reinterpret_cast<NcclStream>(fusestep::detail::backend::stream_of(Space{}));
    float* sums = numbers_.data();
    abort_unless_done(
        ncclReduceScatter(sums, sums + rank_ * share_, share_, ncclFloat, ncclSum, comm_, stream));
    auto* weights = reinterpret_cast<char*>(sums);
    const std::size_t bytes = share_ * weight_bytes;
    abort_unless_done(
        ncclAllGather(weights + rank_ * bytes, weights, bytes, ncclUint8, comm_, stream));
  }

 private:
  int rank_ = 0;
  std::size_t share_ = 0;
  Kokkos::View<float*> numbers_;
  ncclComm_t comm_ = nullptr;
};

void wait_for_gpus() {
  Kokkos::fence("bench::settle");
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace

void time_against_nccl(Results& results, const Effort& effort) {
  // Not `race`, in which each rank would choose its own number of runs for a timing.
  constexpr int repeats = 10;
  const Sizes sizes = gpt2_small(effort.shrink);
  const BareNccl bare(total(sizes));
  for (const DataType type : {DataType::float32, DataType::bfloat16}) {
    const bool is_narrow = type == DataType::bfloat16;
    const Model model(sizes, type);
    const auto master = is_narrow ? fusestep::Master::float32 : fusestep::Master::none;
    fusestep::Optimizer optimizer(Space{}, {model.group(adamw, {.master = master})}, {},
                                  {.comm = MPI_COMM_WORLD, .transport = fusestep::Transport::nccl});
    const auto times = interleave({repeated([&] { optimizer.step(); }, repeats),
                                   repeated([&] { bare.run(is_narrow ? 2 : 4); }, repeats)},
                                  effort.rounds, wait_for_gpus);
    results.add(std::string("GPT-2 small, sharded AdamW, ") + (is_narrow ? "bf16 master" : "fp32"),
                times[0] / repeats, "NCCL's bare collectives", times[1] / repeats);
  }
}

}  // namespace bench
