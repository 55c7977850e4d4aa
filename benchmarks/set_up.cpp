// SPDX-License-Identifier: Apache-2.0
// How the time of set-up grows. A speed-up of 1 is linear, and one of 0.1 quadratic.

#include "race.hpp"
#include "sections.hpp"

#include <fusestep/fusestep.hpp>

namespace bench {
namespace {

using Matrix = Kokkos::View<float**, Kokkos::LayoutRight>;

Work with_columns(int count) {
  return [weights = Matrix("weights", 16, count), gradients = Matrix("gradients", 16, count)] {
    fusestep::Group group("all", adamw);
    for (std::size_t k = 0; k < weights.extent(1); ++k) {
      group.add(Model::name_of(k), Kokkos::subview(weights, Kokkos::ALL, k),
                Kokkos::subview(gradients, Kokkos::ALL, k));
    }
    stepper(group)();
  };
}

Work with_added_groups(int count) {
  return [model = Model(Sizes(count, 16))] {
    fusestep::Optimizer optimizer(Space{}, {});
    for (std::size_t k = 0; k < model.sizes.size(); ++k) {
      const std::string name = Model::name_of(k);
      optimizer.add_group(
          fusestep::Group(name, adamw).add(name, model.weights[k], model.gradients[k]));
    }
    optimizer.step();
  };
}

}  // namespace

void time_set_up(Results& results, const Effort& effort) {
  const auto compare = [&](const std::string& what, Work (*with)(int), int most) {
    const int few = std::max(1, most / 10 / effort.shrink);
    const auto times = race({with(10 * few), repeated(with(few), 10)}, effort.rounds);
    results.add("set-up with " + std::to_string(10 * few) + " " + what, times[0],
                "ten set-ups with a tenth", times[1]);
  };
  compare("columns of one array", &with_columns, 10'000);
  compare("calls of add_group", &with_added_groups, 2'000);
}

}  // namespace bench
