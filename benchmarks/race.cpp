// SPDX-License-Identifier: Apache-2.0
#include "race.hpp"

#include "copy.hpp"

#include "backend/backend.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

namespace bench {
namespace {

void wait_for_device() { Kokkos::fence("bench::settle"); }

}  // namespace

Work stepper(const fusestep::Group& group, const fusestep::Options& options, const Space& space) {
  return [optimizer = std::make_shared<fusestep::Optimizer>(space, std::vector{group}, options)] {
    optimizer->step();
  };
}

Work repeated(const Work& work, int times) {
  return [=] {
    for (int i = 0; i < times; ++i) work();
  };
}

std::vector<Series> race(const std::vector<Work>& contenders, int rounds) {
  if (!fusestep::detail::backend::has_device)
    return interleave(contenders, rounds, wait_for_device);

  constexpr double seconds_a_timing = 0.025;
  const std::vector<Series> trial = interleave(contenders, 1, wait_for_device);
  std::vector<int> repeats;
  std::vector<Work> longer;
  for (std::size_t k = 0; k < contenders.size(); ++k) {
    repeats.push_back(
        static_cast<int>(std::min(1000.0, std::ceil(seconds_a_timing / trial[k][0]))));
    longer.push_back(repeated(contenders[k], repeats.back()));
  }
  std::vector<Series> times = interleave(longer, rounds, wait_for_device);
  for (std::size_t k = 0; k < times.size(); ++k) times[k] = times[k] / repeats[k];
  return times;
}

void warm_up_device() {
  if (!fusestep::detail::backend::has_device) return;
  constexpr std::int64_t traffic = std::int64_t{1} << 29;
  const Copy copy(traffic);
  for (const Kokkos::Timer timer; timer.seconds() < 2; wait_for_device()) copy.run(traffic);
}

}  // namespace bench
