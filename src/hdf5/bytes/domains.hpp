// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "plan/range.hpp"

#include <cstdint>
#include <vector>

namespace fusestep::detail::hdf5 {

/// Large enough for a parallel file system, and small enough to stay in the last cache.
inline constexpr std::int64_t usual_domain = std::int64_t{8} << 20;

/// All ranks, in the order in which they become aggregators: first one of each node, then another.
struct Candidates {
  explicit Candidates(const Channel& channel);  ///< collective

  std::vector<int> ranks;
  std::int64_t nodes = 0;
};

/// A file's bytes, cut into aligned domains. Each has one aggregator, the only rank that writes or
/// reads it. An aggregator takes one domain in each round.
class Domains {
 public:
  Domains() = default;
  /// Takes no more than `aggregators` of the candidates. Addresses past the file's end, up to
  /// `end`, start in a new domain and are rank 0's.
  Domains(std::int64_t file_size, std::int64_t end, std::int64_t length,
          const Candidates& candidates, std::int64_t aggregators);

  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t aggregators() const { return std::ssize(ranks_); }
  [[nodiscard]] bool is_aggregator(int rank) const;

  [[nodiscard]] Range bytes_of(std::int64_t domain) const;
  [[nodiscard]] int rank_of(std::int64_t domain) const;
  [[nodiscard]] std::int64_t round_of(std::int64_t domain) const;

 private:
  std::int64_t file_size_ = 0;
  std::int64_t end_ = 0;
  std::int64_t length_ = 1;
  std::int64_t in_file_ = 0;
  std::int64_t count_ = 0;
  std::vector<int> ranks_;
};

/// Returns `usual_domain`, or less if the file is too small to give each aggregator a domain.
std::int64_t domain_length(std::int64_t file_size, std::int64_t aggregators);

}  // namespace fusestep::detail::hdf5
