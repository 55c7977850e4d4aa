// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"

#include "backend/runtime.hpp"
#include "support/tools.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace fusestep::test {

std::vector<Sharding> all_layouts(Reduction reduction) {
  // The layouts are added one by one, as GCC 12 crashes on what nvcc makes of a braced list.
  std::vector<Sharding> layouts(1);
  layouts.push_back({.gpu_aware_mpi = false});
  layouts.push_back({.ranks_per_node = Sharding::from_machine, .gpu_aware_mpi = false});
  // The stand-in for NCCL reaches the memory from the host.
  const bool has_stand_in =
      detail::backend::runs_on_cpu(Kokkos::DefaultExecutionSpace()) && !device_memory_is_poisoned();
  if (has_stand_in) layouts.push_back({.transport = Transport::nccl});
  for (int node = 1; node < world_size(); ++node) {
    if (world_size() % node != 0) continue;
    if (has_stand_in) layouts.push_back({.ranks_per_node = node, .transport = Transport::nccl});
    layouts.push_back({.ranks_per_node = node});
  }
  for (Sharding& layout : layouts) layout.reduction = reduction;
  return layouts;
}

std::string describe(const Sharding& sharding) {
  constexpr std::array transports{"", ", nccl", ", tree"};
  return "ranks_per_node " + std::to_string(sharding.ranks_per_node) +
         transports.at(static_cast<std::size_t>(sharding.transport)) +
         (sharding.overlap ? ", overlap" : "") + (sharding.reduce_each_call ? ", each call" : "") +
         (sharding.gpu_aware_mpi.value_or(true) ? "" : ", staged");
}

RankGradients random_rank_gradients(Random& random, const Problem& problem, double size,
                                    double absence, const Gradients& window) {
  RankGradients gradients(world_size());
  for (Gradients& of_rank : gradients) of_rank = random_gradients(random, problem, size, absence);
  // Where the terms all but cancel, the order of a sum in fp32 decides Adam's direction, and no
  // reference can tell it. So one of them changes its sign.
  for (const auto& [name, sums] : reduced(gradients, Reduction::sum)) {
    const auto holder =
        std::ranges::find_if(gradients, [&](const Gradients& each) { return each.contains(name); });
    Values& terms = holder->at(name);
    const Values before = window.contains(name) ? window.at(name) : Values(sums.size());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (std::abs(before[i] + sums[i]) < 1e-3 * std::abs(terms[i])) terms[i] = -terms[i];
    }
  }
  return gradients;
}

Gradients open_window(const Twin& twin, Reduction reduction) {
  Gradients window;
  for (const ReferenceTensor& tensor : twin.reference.tensors) {
    if (!tensor.window_sum) continue;
    Values& sums = window[tensor.spec.name] = *tensor.window_sum;
    for (double& sum : sums) sum *= reduction == Reduction::mean ? world_size() : 1;
  }
  return window;
}

Gradients reduced(const RankGradients& gradients, Reduction reduction) {
  const double count = reduction == Reduction::sum ? 1 : static_cast<double>(gradients.size());
  Gradients total;
  for (const Gradients& of_rank : gradients) {
    for (const auto& [name, values] : of_rank) {
      Values& sum = total.try_emplace(name, values.size()).first->second;
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += values[i] / count;
    }
  }
  return total;
}

Verdict step_on_all_ranks(Twin& twin, const RankGradients& gradients, Reduction reduction,
                          const Call& call) {
  twin.step_library(gradients[world_rank()], call);
  twin.step_reference(reduced(gradients, reduction), call);
  Verdict verdict = twin.compare();
  verdict.require(twin.gradients_are(gradients[world_rank()]), "gradients");

  const Report report = twin.optimizer.report();
  Values shared{report.gradient_norm};
  for (const TrustRatio& trust : report.trust_ratios) shared.push_back(trust.ratio);
  for (const auto& [name, tensor] : twin.tensors) {
    const Values weights = tensor.weight.read();
    shared.insert(shared.end(), weights.begin(), weights.end());
  }
  verdict.require(same_on_all_ranks(shared), "norm, ratios and weights against rank 0's");
  return verdict;
}

}  // namespace fusestep::test
