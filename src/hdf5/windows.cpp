// SPDX-License-Identifier: Apache-2.0
#include "hdf5/windows.hpp"

#include "hdf5/io_tuning.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

namespace fusestep::detail::hdf5 {

Candidates::Candidates(const Channel& channel) : ranks(static_cast<std::size_t>(channel.size())) {
  std::map<int, int> ranks_on_node;
  std::vector<int> places;
  for (const int node : channel.nodes()) places.push_back(ranks_on_node[node]++);
  nodes = std::ssize(ranks_on_node);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return places[rank]; });
}

Windows::Windows(std::int64_t file_size, std::int64_t end, std::int64_t length,
                 const Candidates& candidates, std::int64_t aggregators)
    : file_size_(file_size),
      end_(end),
      length_(length),
      in_file_(divide_up(file_size, length)),
      count_(divide_up(end, length)),
      ranks_(candidates.ranks.begin(),
             candidates.ranks.begin() +
                 std::min({aggregators, in_file_, std::int64_t{std::ssize(candidates.ranks)}})) {}

bool Windows::is_aggregator(int rank) const { return std::ranges::count(ranks_, rank) > 0; }

Range Windows::bytes_of(std::int64_t window) const {
  return Range{0, window < in_file_ ? file_size_ : end_}.slice(window, length_);
}

// Windows are dealt round-robin, as stripes are, so that an aggregator uses few file servers.
int Windows::rank_of(std::int64_t window) const {
  return window < in_file_ ? ranks_[window % aggregators()] : 0;
}

// Aggregators start at different places in the file. If they took neighbouring windows, all would
// need the same few ranks' shards at once.
std::int64_t Windows::round_of(std::int64_t window) const {
  const std::int64_t rounds = divide_up(in_file_, aggregators());
  if (window >= in_file_) return rounds + window - in_file_;
  return (window / aggregators() + window % aggregators() * rounds / aggregators()) % rounds;
}

std::int64_t window_length(std::int64_t file_size, std::int64_t aggregators) {
  if (io_tuning().window != 0) return io_tuning().window;
  const auto share = std::bit_floor(static_cast<std::uint64_t>(file_size / aggregators));
  return std::clamp(static_cast<std::int64_t>(share), usual_window / 4, usual_window);
}

}  // namespace fusestep::detail::hdf5
