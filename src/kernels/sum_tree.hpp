// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>

namespace fusestep::detail {

/// Which kernel wrote the chunks' sums.
enum class Sums : std::uint8_t { of_gradient, of_own_gradient, of_rule };

/// Adds up the sums of any run of chunks, with no thread's work growing with the run.
///
/// Level 0 is the chunks. Node j of each further level is the sum of the `fan_in` nodes below it
/// from j * `fan_in` on. A run is then a few whole nodes of each level, and as the sums are exact,
/// their grouping changes no bit.
struct SumTree {
  std::int64_t fan_in;
  std::int64_t chunks;  ///< no node lies beyond them
  std::int64_t sums;    ///< a Sums, widened so that kernels have no padding

  /// The nodes of the next level that lie wholly over `nodes`.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION Range above(Range nodes) const {
    return {.begin = (nodes.begin + fan_in - 1) / fan_in, .end = nodes.end / fan_in};
  }

  /// The place in Tables::sum_nodes of a node above level 0.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION std::int64_t place(int level, std::int64_t index) const {
    for (std::int64_t size = chunks / fan_in; level > 1; size /= fan_in, --level) index += size;
    return index;
  }

  [[nodiscard]] KOKKOS_INLINE_FUNCTION SumPair node(const Tables& tables, int level,
                                                    std::int64_t index) const {
    if (level > 0) return tables.sum_nodes[place(level, index)];
    if (static_cast<Sums>(sums) == Sums::of_rule) {
      return {BinnedSum(tables.partials[2 * index]), BinnedSum(tables.partials[2 * index + 1])};
    }
    const std::int32_t tensor = tables.chunks[index].tensor;
    const double squares = tables.partials[2 * index];
    SumPair sums_of_node;
    if (static_cast<Sums>(sums) == Sums::of_own_gradient ||
        tables.tensors[tensor].counts_in_norms) {
      sums_of_node.first = BinnedSum(squares);
    }
    if (!Kokkos::isfinite(squares)) sums_of_node.non_finite_tensor = tensor;
    return sums_of_node;
  }

  /// Calls `finish` once with the sum over `run`.
  template <class Walk, class Finish>
  KOKKOS_FORCEINLINE_FUNCTION void add_up(const Walk& walk, const Tables& tables, Range run,
                                          const Finish& finish) const {
    std::int64_t terms = run.end - run.begin;
    for (Range nodes = run; has_node_above(nodes);) {
      nodes = above(nodes);
      terms -= (nodes.end - nodes.begin) * (fan_in - 1);
    }
    walk.add_up(terms, [&](std::int64_t index) { return term(tables, run, index); }, finish);
  }

 private:
  [[nodiscard]] KOKKOS_INLINE_FUNCTION bool has_node_above(Range nodes) const {
    return nodes.end - nodes.begin >= fan_in && above(nodes).end > above(nodes).begin;
  }

  /// Level by level, the terms are the nodes before and after those that the next level covers.
  [[nodiscard]] KOKKOS_INLINE_FUNCTION SumPair term(const Tables& tables, Range nodes,
                                                    std::int64_t index) const {
    int level = 0;
    for (; has_node_above(nodes); ++level) {
      const Range next = above(nodes);
      const std::int64_t covered = (next.end - next.begin) * fan_in;
      const std::int64_t uncovered = nodes.end - nodes.begin - covered;
      if (index < uncovered) {
        if (nodes.begin + index >= next.begin * fan_in) index += covered;
        break;
      }
      index -= uncovered;
      nodes = next;
    }
    return node(tables, level, nodes.begin + index);
  }
};

/// The size of Tables::sum_nodes.
std::size_t sum_tree_nodes(const Device& device, std::size_t chunks);

/// Enqueues the sums of the nodes over `chunks`, for runs within them of at most `longest_run`.
SumTree build_sum_tree(const Device& device, const Tables& tables, Sums sums, Range chunks,
                       std::int64_t longest_run = INT64_MAX);

}  // namespace fusestep::detail
