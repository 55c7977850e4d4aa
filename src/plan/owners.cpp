// SPDX-License-Identifier: Apache-2.0
#include "plan/owners.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace fusestep::detail {
namespace {

/// The parts have no owners yet.
std::vector<Part> divided(const MatrixJob& job, double largest_cost, std::int64_t workers) {
  const Range units{.end = std::ssize(job.cuts) - 1};
  const double wanted = job.cost > largest_cost ? std::ceil(job.cost / largest_cost) : 1;
  const auto count = static_cast<std::int64_t>(
      std::min(wanted, static_cast<double>(std::min(units.size(), workers))));
  std::vector<Part> parts;
  for (std::int64_t k = 0; k < count; ++k) {
    const Range taken = units.part(k, count);
    parts.push_back({0, {job.cuts[taken.begin], job.cuts[taken.end]}});
  }
  return parts;
}

}  // namespace

std::vector<std::vector<Part>> assign_owners(const std::vector<MatrixJob>& jobs,
                                             std::vector<double>& loads) {
  double share = 0;
  for (const MatrixJob& job : jobs) share += job.cost / static_cast<double>(loads.size());
  std::vector<std::vector<Part>> parts;
  parts.reserve(jobs.size());
  for (const MatrixJob& job : jobs) parts.push_back(divided(job, share / 8, std::ssize(loads)));
  std::vector<std::size_t> order(jobs.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t job) {
    return jobs[job].cost / static_cast<double>(parts[job].size());
  });

  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int worker = 0; worker < std::ssize(loads); ++worker)
    lightest.emplace(loads[worker], worker);
  for (const std::size_t job : order) {
    // A worker holds one range of a tensor, so none comes back before all parts are given.
    std::ranges::stable_sort(parts[job], std::greater(),
                             [](const Part& part) { return part.elements.size(); });
    for (Part& part : parts[job]) {
      part.shard = lightest.top().second;
      lightest.pop();
    }
    const auto size = static_cast<double>(std::max<std::int64_t>(jobs[job].cuts.back(), 1));
    for (const auto& [worker, elements] : parts[job]) {
      loads[worker] += jobs[job].cost * static_cast<double>(elements.size()) / size;
      lightest.emplace(loads[worker], worker);
    }
    std::ranges::sort(parts[job], {}, [](const Part& part) { return part.elements.begin; });
  }
  return parts;
}

}  // namespace fusestep::detail
