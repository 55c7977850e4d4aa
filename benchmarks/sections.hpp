// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "results.hpp"

#include <fusestep/rules.hpp>

namespace bench {

inline constexpr fusestep::Adam adamw{.lr = 1e-4, .weight_decay = 0.01};
inline constexpr fusestep::Lamb lamb{.lr = 1e-4, .weight_decay = 0.01};

// one_process.cpp

void time_rules(Results& results, int rounds);
void time_small_tensors(Results& results, int rounds);
void time_precision(Results& results, int rounds);
void time_8_bit_state(Results& results, int rounds);
void time_cached_lamb(Results& results, int rounds);

// sharded.cpp; collective over MPI_COMM_WORLD

void time_sharding(Results& results, int rounds);

}  // namespace bench
