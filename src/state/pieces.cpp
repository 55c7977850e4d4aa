// SPDX-License-Identifier: Apache-2.0
#include "state/pieces.hpp"

#include "formats/hash.hpp"
#include "state/block_cover.hpp"
#include "state/replicas.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

namespace fusestep::detail {
namespace {

Block block_of(const TensorEntry& tensor) {
  return Block(tensor.layout.extents, tensor.piece->offsets);
}

Block whole_of(const TensorEntry& tensor) { return Block(tensor.piece->global_shape); }

/// Equal on the ranks that can share a block's state.
std::uint64_t identity_of(const TensorEntry& tensor) {
  return hash_text(to_text(tensor.piece->offsets) + to_text(tensor.layout.extents) +
                   order_text(tensor.layout) + tensor.limits_text());
}

/// Every rank sees the same blocks here, so all throw alike.
[[noreturn]] void name_the_fault(const Channel& channel, const TensorEntry& tensor) {
  const std::vector<Block> all = channel.gather(block_of(tensor));
  const HeldBlocks held(all, channel.gather(identity_of(tensor)));
  const bool is_complex = tensor.layout.is_complex;
  const auto fault = held.fault(
      whole_of(tensor), "the global shape " + shape_text(tensor.piece->global_shape, is_complex),
      is_complex,
      " are the same block in different layouts or with different limits, expected one order of "
      "its axes, and each of lower_bound, upper_bound and step_factor on both or on neither");
  throw Error(tensor.context() + fault.value_or("its pieces do not cover the global shape once"));
}

/// A division of all ranks into groups, as this rank needs to know it.
struct Grouping {
  std::vector<int> own_group;
  std::uint64_t coefficient;

  Grouping(std::vector<int> group, int rank)
      : own_group(std::move(group)), coefficient(zero_sum_coefficient(own_group, rank)) {}
};

/// The ranks that have the same block of this tensor as this one.
Grouping grouping_by(const Channel& channel, const TensorEntry& tensor) {
  const std::vector<std::uint64_t> identities = channel.gather(identity_of(tensor));
  std::vector<int> group;
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (identities[rank] == identities[channel.rank()]) group.push_back(rank);
  }
  return {std::move(group), channel.rank()};
}

/// Removes from `tensors`, and returns, those that fit the grouping: each group holds one block,
/// and the groups' blocks cover the tensor once.
std::vector<std::size_t> take_fitting(const Channel& channel, const TensorList& list,
                                      const Grouping& grouping, std::vector<std::size_t>& tensors) {
  const bool is_first = grouping.own_group.front() == channel.rank();
  std::vector<std::uint64_t> sums;
  for (const std::size_t index : tensors) {
    const TensorEntry& tensor = list.tensors()[index];
    sums.push_back((is_first ? block_of(tensor).fingerprint() : 0) +
                   grouping.coefficient * identity_of(tensor));
  }
  channel.sum(sums);
  std::vector<std::size_t> fitting;
  std::vector<std::size_t> rest;
  for (std::size_t k = 0; const std::size_t index : tensors) {
    (sums[k++] == whole_of(list.tensors()[index]).fingerprint() ? fitting : rest).push_back(index);
  }
  tensors = std::move(rest);
  return fitting;
}

/// Bit b of byte a says that axis a is slower than axis b.
using Precedence = std::array<std::uint8_t, max_rank>;

/// With `is_shown`, only for the axes that have an order to show, which those of one cell do not.
Precedence precedence_of(const Layout& layout, bool is_shown) {
  Precedence slower{};
  const auto shows = [&](std::size_t axis) {
    return !is_shown || (layout.extents[axis] > 1 && layout.size() > 0);
  };
  for (std::size_t first = 0; first < layout.extents.size(); ++first) {
    for (std::size_t second = first + 1; second < layout.extents.size(); ++second) {
      const std::uint8_t slow = layout.order[first];
      const std::uint8_t fast = layout.order[second];
      if (shows(slow) && shows(fast)) slower.at(slow) |= 1U << fast;
    }
  }
  return slower;
}

/// The layout with an order of its axes that obeys `wanted`. Its own is preferred, and then
/// row-major and column-major. If there is none, the ranks differ in their layouts.
std::optional<Layout> ordered_by(Layout layout, const Precedence& wanted) {
  const auto obeys = [&] {
    return std::ranges::equal(precedence_of(layout, false), wanted,
                              [](unsigned own, unsigned other) { return (other & ~own) == 0; });
  };
  if (obeys()) return layout;
  const auto axes =
      std::span(layout.order).first(layout.extents.size() - (layout.is_complex ? 1 : 0));
  std::ranges::sort(axes);
  if (obeys()) return layout;
  std::ranges::reverse(axes);
  do {
    if (obeys()) return layout;
  } while (std::ranges::prev_permutation(axes).found);
  return std::nullopt;
}

/// Random rounding numbers the cells of the whole tensor in the order of its axes. A block that is
/// one cell wide does not show that order, so it takes the other blocks'.
void share_orders(const Channel& channel, TensorList& list, std::vector<std::size_t> pieces) {
  std::erase_if(pieces, [&](std::size_t index) {
    const GroupSettings& options = list.group_of(list.tensors()[index]).options;
    return options.master != Master::stochastic_rounding && options.moments != Moments::bfloat16;
  });
  std::vector<Precedence> shown;
  shown.reserve(pieces.size());
  for (const std::size_t index : pieces)
    shown.push_back(precedence_of(list.tensors()[index].layout, true));
  channel.merge_bits(
      {reinterpret_cast<std::uint8_t*>(shown.data()), std::span(shown).size_bytes()});
  for (std::size_t k = 0; k < pieces.size(); ++k) {
    const Layout& own = list.tensors()[pieces[k]].layout;
    if (const auto found = ordered_by(own, shown[k]); found && own.size() > 0)
      list.reorder(pieces[k], *found);
  }
}

}  // namespace

// Most tensors are divided among the ranks in the same way. So the number of collective calls grows
// with the number of different divisions, not with the number of tensors.
void match_pieces(const Exchange& exchange, TensorList& list, std::size_t first) {
  const Channel& channel = exchange.channel();
  std::vector<std::size_t> unmatched;
  for (std::size_t index = first; index < list.tensors().size(); ++index) {
    if (list.tensors()[index].piece) unmatched.push_back(index);
  }
  if (unmatched.empty()) return;
  if (exchange.distribution().clips_before_reduction) {
    throw Error(list.tensors()[unmatched.front()].context() +
                "it is a piece, expected only replicated tensors with clip_before_reduction");
  }
  share_orders(channel, list, unmatched);
  take_fitting(channel, list, Grouping({channel.rank()}, channel.rank()), unmatched);

  for (int number = 0; !unmatched.empty(); ++number) {
    const std::size_t example = unmatched.front();
    const Grouping grouping = grouping_by(channel, list.tensors()[example]);
    const std::vector<std::size_t> shared = take_fitting(channel, list, grouping, unmatched);
    if (shared.empty() || shared.front() != example)
      name_the_fault(channel, list.tensors()[example]);
    std::vector<std::int64_t> negated_sizes;
    negated_sizes.reserve(shared.size());
    for (const std::size_t index : shared) {
      negated_sizes.push_back(-list.tensors()[index].layout.size());
    }
    channel.minimum(negated_sizes);
    const auto holders = exchange.holders_among(grouping.own_group, number);
    for (std::size_t k = 0; k < shared.size(); ++k) {
      list.share_block(shared[k], holders, -negated_sizes[k]);
    }
  }
}

}  // namespace fusestep::detail
