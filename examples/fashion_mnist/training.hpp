// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "common/ranks.hpp"

#include <optional>
#include <string>

namespace example {

struct Settings {
  std::string optimizer = "adamw";
  std::string precision = "fp32";
  std::string state = "fp32";
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string checkpoint;
  int epochs = 5;
  int batch = 128;
  int accumulate = 1;
  unsigned seed = 1;
  std::optional<double> lr;
  std::optional<double> clip;
  std::optional<double> target;
};

/// Trains on all ranks, printing a line for each epoch and then the accuracy on the test set.
void train(const Settings& settings, const Ranks& ranks);

}  // namespace example
