// SPDX-License-Identifier: Apache-2.0
#include "state/replicas.hpp"

#include "formats/hash.hpp"
#include "kernels/kernels.hpp"
#include "state/sharing.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

namespace fusestep::detail {
namespace {

/// This rank's coefficient for each tensor, among the ranks that hold the same part of it.
class Coefficients {
 public:
  explicit Coefficients(const Channel& ranks)
      : rank_(ranks.rank()), all_(static_cast<std::size_t>(ranks.size())) {
    std::iota(all_.begin(), all_.end(), 0);
  }

  std::uint64_t of(const TensorEntry& tensor, Extent extent = Extent::weight) {
    const bool is_divided = tensor.piece && extent == Extent::weight;
    const Holders* holders = is_divided ? tensor.holders() : nullptr;
    if (is_divided && holders == nullptr) return 0;
    const auto [entry, is_new] = known_.try_emplace(holders);
    if (is_new)
      entry->second = zero_sum_coefficient(holders != nullptr ? holders->ranks : all_, rank_);
    return entry->second;
  }

 private:
  int rank_;
  std::vector<int> all_;
  std::map<const Holders*, std::uint64_t> known_;
};

}  // namespace

std::uint64_t zero_sum_coefficient(std::span<const int> group, int rank) {
  std::uint64_t coefficient = 0;
  for (const int other : group.subspan(1)) {
    const std::uint64_t number = scramble(static_cast<std::uint64_t>(other)) | 1U;
    if (rank == other) coefficient = number;
    if (rank == group.front()) coefficient -= number;
  }
  return coefficient;
}

bool replicas_agree(const OptimizerState& state, std::size_t tensor, Extent extent,
                    std::uint64_t digest) {
  digest *= Coefficients(state.channel()).of(state.list.tensors()[tensor], extent);
  state.channel().sum({&digest, 1});
  return digest == 0;
}

void compare_replicas(const OptimizerState& state, std::string_view call) {
  const Channel& ranks = state.channel();
  const std::vector<TensorEntry>& tensors = state.list.tensors();
  const auto has_replicas = [](const TensorEntry& each) {
    return !each.piece || each.holders() != nullptr;
  };
  if (state.inputs_are_checked || ranks.size() == 1 || std::ranges::none_of(tensors, has_replicas))
    return;

  std::vector<std::uint64_t> sums;
  ranks.agree([&] {
    wait_for_own_weights(state);
    state.list.use_views(Use::reads_limits);
    const DeviceArray<std::uint64_t> digests(state.device, "FuseStep::Tables::digests",
                                             tensors.size() * digests_per_tensor);
    launch_digests(state.device, state.tables.whole(), state.tables.whole_chunks(), digests.data());
    sums = digests.read(state.device);
    Coefficients coefficients(ranks);
    for (std::size_t k = 0; k < sums.size(); ++k)
      sums[k] *= coefficients.of(tensors[k / digests_per_tensor]);
  });
  ranks.sum(sums);
  const auto differing = std::ranges::find_if(sums, [](std::uint64_t sum) { return sum != 0; });
  if (differing == sums.end()) return;
  const auto index = static_cast<std::size_t>(differing - sums.begin());
  const std::size_t array = index % digests_per_tensor;
  ranks.from_root([&]() -> std::string {
    throw Error(std::string(call) + ": " + tensors[index / digests_per_tensor].context() + "the " +
                (array == 0 ? "weight" : CellViews::roles.at(array - 1)) +
                " differs between the ranks that hold it, expected the same values on all; set it "
                "on every rank, or broadcast it");
  });
}

}  // namespace fusestep::detail
