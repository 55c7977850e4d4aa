// SPDX-License-Identifier: Apache-2.0
// Muon and SOAP on the matrices of GPT-2 small's blocks.

#include "race.hpp"
#include "sections.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

namespace bench {

void time_muon(Results& results, const Effort& effort) {
  const fusestep::Muon rule{.lr = adamw.lr, .weight_decay = adamw.weight_decay};
  const auto width = static_cast<std::int64_t>(768 / std::sqrt(effort.shrink));
  fusestep::Group ours("matrices", rule);
  fusestep::Muon in_full = rule;
  in_full.products = fusestep::Products::full;
  fusestep::Group full("matrices", in_full);
  // The interval is 1, so that every step takes equally long.
  fusestep::Group soap("matrices", fusestep::Soap{.precondition_frequency = 1});
  fusestep::Group plain("matrices", adamw);
  std::int64_t operations = 0;
  std::size_t count = 0;
  for (int layer = 0; layer < 12; ++layer) {
    for (const auto& [rows, columns] : {std::pair(3, 1), {1, 1}, {4, 1}, {1, 4}}) {
      const Kokkos::View<float**> weight("weight", rows * width, columns * width);
      const Kokkos::View<float**> gradient("gradient", rows * width, columns * width);
      fill_randomly(gradient.data(), std::ssize(gradient), DataType::float32);
      const std::string name = Model::name_of(count++);
      ours.add(name, weight, gradient);
      plain.add(name, weight, gradient);
      full.add(name, weight, gradient);
      if (layer == 0) soap.add(name, weight, gradient);
      // An iteration has two products with the matrix, and squares its Gram matrix.
      operations += rule.ns_steps * (4 * std::max(rows, columns) + 2) * width * width * width;
    }
  }
  const auto times = race({stepper(ours), stepper(plain), stepper(full)}, effort.rounds);
  const auto rate = static_cast<int>(static_cast<double>(operations) / median(times[0]) / 1e9);
  results.add("48 matrices, Muon at " + std::to_string(rate) + " GFLOP/s", times[0], "our AdamW",
              times[1]);
  results.add("48 matrices, Muon", times[0], "Muon in fp32", times[2]);
  if (FUSESTEP_HAS_LAPACK == 0) return;
  const auto beside = race({stepper(soap), stepper(plain)}, effort.rounds);
  results.add("4 matrices, SOAP with new bases", beside[0], "our AdamW on 48", beside[1]);
}

}  // namespace bench
