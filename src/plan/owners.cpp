// SPDX-License-Identifier: Apache-2.0
#include "plan/owners.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace fusestep::detail {

std::vector<int> assign_owners(const std::vector<double>& costs, int workers) {
  std::vector<std::size_t> jobs(costs.size());
  std::iota(jobs.begin(), jobs.end(), std::size_t{0});
  std::stable_sort(jobs.begin(), jobs.end(), [&](auto a, auto b) { return costs[a] > costs[b]; });

  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int worker = 0; worker < workers; ++worker) loads.emplace(0, worker);
  std::vector<int> owners(costs.size());
  for (const std::size_t job : jobs) {
    const auto [load, worker] = loads.top();
    loads.pop();
    loads.emplace(load + costs[job], worker);
    owners[job] = worker;
  }
  return owners;
}

}  // namespace fusestep::detail
