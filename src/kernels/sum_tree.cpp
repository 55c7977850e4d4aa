// SPDX-License-Identifier: Apache-2.0
#include "kernels/sum_tree.hpp"

#include "device/launch.hpp"

namespace fusestep::detail {
namespace {

struct SumLevelKernel {
  static constexpr const char* label = "FuseStep::Optimizer::sum_level";
  Tables tables;
  SumTree tree;
  std::int64_t level;
  std::int64_t first_node;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    if (!tables.control->call.closes_window) return;
    const std::int64_t node = first_node + item;
    const auto own_level = static_cast<int>(level);
    walk.add_up(
        tree.fan_in,
        [&](std::int64_t k) { return tree.node(tables, own_level - 1, node * tree.fan_in + k); },
        [&](const SumPair& sum) { tables.sum_nodes[tree.place(own_level, node)] = sum; });
  }
};

}  // namespace

std::size_t sum_tree_nodes(const Device& device, std::size_t chunks) {
  return chunks / static_cast<std::size_t>(device.tuning().fan_in - 1);
}

SumTree build_sum_tree(const Device& device, const Tables& tables, Sums sums, Range chunks,
                       std::int64_t longest_run) {
  const SumTree tree{.fan_in = device.tuning().fan_in,
                     .chunks = chunks.end,
                     .sums = static_cast<std::int64_t>(sums)};
  Range nodes = tree.above(chunks);
  for (std::int64_t level = 1; !nodes.empty() && longest_run >= tree.fan_in; ++level) {
    launch_walk(device, nodes.size(), SumLevelKernel{tables, tree, level, nodes.begin});
    nodes = tree.above(nodes);
    longest_run /= tree.fan_in;
  }
  return tree;
}

}  // namespace fusestep::detail
