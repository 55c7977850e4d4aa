// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "results.hpp"

#include <fusestep/rules.hpp>

#include <string>

namespace bench {

inline constexpr fusestep::Adam adamw{.lr = 1e-4, .weight_decay = 0.01};
inline constexpr fusestep::Lamb lamb{.lr = 1e-4, .weight_decay = 0.01};

struct Effort {
  int rounds = 15;
  /// Divides the sizes of the large tensor lists, for a slow device.
  int shrink = 1;

  // These are for `time_uses`.
  bool is_wide = false;
  unsigned seed = 1;
  std::string matching{};  ///< a regular expression for the uses' names
  std::string problems{};  ///< a file to describe them in
};

// one_process.cpp

void time_rules(Results& results, const Effort& effort);
void time_small_tensors(Results& results, const Effort& effort);
void time_precision(Results& results, const Effort& effort);
void time_choices(Results& results, const Effort& effort);
void time_cached_lamb(Results& results, const Effort& effort);
void time_averages_and_norms(Results& results, const Effort& effort);

// custom_rule.cpp

void time_custom_rule(Results& results, const Effort& effort);

// fields.cpp

void time_fields(Results& results, const Effort& effort);

// formats.cpp

void time_formats(Results& results, const Effort& effort);

// muon.cpp

void time_muon(Results& results, const Effort& effort);

// nccl.cpp; collective over MPI_COMM_WORLD, with one rank for each GPU

void time_against_nccl(Results& results, const Effort& effort);

// set_up.cpp

void time_set_up(Results& results, const Effort& effort);

// uses/timing.cpp

void time_uses(Results& results, const Effort& effort);

// sharded.cpp; collective over MPI_COMM_WORLD

void time_separate_views(Results& results, const Effort& effort);
void time_against_all_reduce(Results& results, const Effort& effort);

}  // namespace bench
