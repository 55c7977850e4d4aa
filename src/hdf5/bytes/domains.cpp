// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/domains.hpp"

#include "hdf5/bytes/io_tuning.hpp"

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

Domains::Domains(std::int64_t file_size, std::int64_t end, std::int64_t length,
                 const Candidates& candidates, std::int64_t aggregators)
    : file_size_(file_size),
      end_(end),
      length_(length),
      in_file_(divide_up(file_size, length)),
      count_(divide_up(end, length)),
      ranks_(candidates.ranks.begin(),
             candidates.ranks.begin() +
                 std::min({aggregators, in_file_, std::int64_t{std::ssize(candidates.ranks)}})) {}

bool Domains::is_aggregator(int rank) const { return std::ranges::count(ranks_, rank) > 0; }

Range Domains::bytes_of(std::int64_t domain) const {
  return Range{0, domain < in_file_ ? file_size_ : end_}.slice(domain, length_);
}

// Domains are dealt round-robin, as stripes are, so that an aggregator uses few file servers.
int Domains::rank_of(std::int64_t domain) const {
  return domain < in_file_ ? ranks_[domain % aggregators()] : 0;
}

// Aggregators start at different places in the file. If they took neighbouring domains, all would
// need the same few ranks' shards at once.
std::int64_t Domains::round_of(std::int64_t domain) const {
  const std::int64_t rounds = divide_up(in_file_, aggregators());
  if (domain >= in_file_) return rounds + domain - in_file_;
  return (domain / aggregators() + domain % aggregators() * rounds / aggregators()) % rounds;
}

std::int64_t domain_length(std::int64_t file_size, std::int64_t aggregators) {
  if (io_tuning().domain != 0) return io_tuning().domain;
  const auto share = std::bit_floor(static_cast<std::uint64_t>(file_size / aggregators));
  return std::clamp(static_cast<std::int64_t>(share), usual_domain / 4, usual_domain);
}

}  // namespace fusestep::detail::hdf5
