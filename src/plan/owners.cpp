// SPDX-License-Identifier: Apache-2.0
#include "plan/owners.hpp"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace fusestep::detail {

std::vector<int> assign_owners(const std::vector<double>& costs, std::vector<double>& loads) {
  std::vector<std::size_t> jobs(costs.size());
  std::iota(jobs.begin(), jobs.end(), std::size_t{0});
  std::stable_sort(jobs.begin(), jobs.end(), [&](auto a, auto b) { return costs[a] > costs[b]; });

  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int worker = 0; worker < std::ssize(loads); ++worker)
    lightest.emplace(loads[worker], worker);
  std::vector<int> owners(costs.size());
  for (const std::size_t job : jobs) {
    const int worker = lightest.top().second;
    lightest.pop();
    lightest.emplace(loads[worker] += costs[job], worker);
    owners[job] = worker;
  }
  return owners;
}

}  // namespace fusestep::detail
