// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/domains.hpp"

#include <catch2/catch_test_macros.hpp>

#include <set>
#include <utility>

namespace fusestep::test {
namespace {

using namespace detail::hdf5;

class Cluster : public detail::Channel {
 public:
  explicit Cluster(std::vector<int> nodes)
      : Channel(0, static_cast<int>(nodes.size())), nodes_(std::move(nodes)) {}
  [[nodiscard]] std::vector<int> nodes() const override { return nodes_; }

 private:
  std::vector<int> nodes_;
};

}  // namespace

TEST_CASE("writers are spread over the nodes, however the ranks are placed") {
  const Candidates candidates(Cluster({0, 0, 2, 0, 2, 5}));
  CHECK(candidates.nodes == 3);
  CHECK(candidates.ranks == std::vector{0, 2, 5, 1, 4, 3});
}

TEST_CASE("on 16,384 ranks each node's writer has one domain a round, and as many as the others") {
  std::vector<int> nodes(16'384);
  for (int rank = 0; rank < 16'384; ++rank) nodes[rank] = rank / 4;
  const Candidates candidates{Cluster(nodes)};
  const std::int64_t size = 1'200'000'000'000;
  const Domains domains(size, size, domain_length(size, 4096), candidates, candidates.nodes);
  std::set<std::pair<int, std::int64_t>> turns;
  std::set<std::int64_t> rounds;
  for (std::int64_t domain = 0; domain < domains.count(); ++domain) {
    turns.emplace(domains.rank_of(domain) / 4, domains.round_of(domain));
    rounds.insert(domains.round_of(domain));
  }
  CHECK(domains.count() == 143'052);  // of 8 MiB
  CHECK(std::ssize(turns) == domains.count());
  CHECK(rounds.size() == 35);
}

}  // namespace fusestep::test
