// SPDX-License-Identifier: Apache-2.0
#include "state/pieces.hpp"

#include "formats/hash.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <vector>

namespace fusestep::detail {
namespace {

/// Pieces cover a tensor if each one's end is another's start, and then these cancel in the sum.
std::uint64_t fingerprint_of(Range rows) {
  return scramble(static_cast<std::uint64_t>(rows.end)) -
         scramble(static_cast<std::uint64_t>(rows.begin));
}

Range rows_of(const TensorEntry& tensor) {
  return {tensor.piece->offset, tensor.piece->offset + tensor.layout.extents[0]};
}

/// Every rank sees the same rows here, so all throw alike.
void name_the_fault(const Channel& channel, const TensorEntry& tensor) {
  const std::vector<Range> rows = channel.gather(rows_of(tensor));
  std::vector<std::size_t> ranks;
  for (std::size_t rank = 0; rank < rows.size(); ++rank) {
    if (!rows[rank].empty()) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](std::size_t rank) { return rows[rank].begin; });
  std::int64_t covered = 0;
  for (const std::size_t rank : ranks) {
    if (rows[rank].begin != covered) {
      throw Error(tensor.context() + "the piece of rank " + std::to_string(rank) + " has offset " +
                  to_text(rows[rank].begin) + ", expected " + to_text(covered) +
                  ": pieces must neither overlap nor leave a gap");
    }
    covered = rows[rank].end;
  }
  throw Error(tensor.context() + "the pieces of all ranks cover " + to_text(covered) +
              " rows, expected the " + to_text(tensor.piece->global_shape[0]) +
              " of the global shape");
}

}  // namespace

void check_pieces_cover(const OptimizerState& state, std::span<const TensorEntry> tensors) {
  std::vector<const TensorEntry*> pieces;
  std::vector<std::uint64_t> sums;
  for (const TensorEntry& tensor : tensors) {
    if (!tensor.piece) continue;
    if (state.distribution().clips_before_reduction) {
      throw Error(tensor.context() +
                  "it is a piece, expected only replicated tensors with clip_before_reduction");
    }
    pieces.push_back(&tensor);
    sums.push_back(fingerprint_of(rows_of(tensor)));
  }
  state.channel().sum(sums);
  for (std::size_t k = 0; k < pieces.size(); ++k) {
    if (sums[k] != fingerprint_of({0, pieces[k]->piece->global_shape[0]})) {
      name_the_fault(state.channel(), *pieces[k]);
    }
  }
}

}  // namespace fusestep::detail
