// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/verdict.hpp"

#include <fusestep/sharding.hpp>

#include <mpi.h>

#include <functional>
#include <string>
#include <vector>

namespace fusestep::test {

int world_rank();
int world_size();

/// Whether device memory is poisoned or beyond this MPI's reach, so that no test may hand it over.
bool mpi_must_stage(Transport transport = Transport::pairwise);
/// `sharding` over all ranks, unless it has a communicator, and with device pointers unless it says
/// otherwise or they must be staged. Rig and Twin
/// apply this themselves.
Sharding on_world(Sharding sharding = {});

// The functions below are collective.

/// This rank holds the values that rank 0 holds.
Verdict same_on_all_ranks(const Values& values);
/// `action` throws the same fusestep::Error on every rank, and its text holds all of `words`.
Verdict refused_on_all_ranks(const std::function<void()>& action,
                             const std::vector<std::string>& words);

}  // namespace fusestep::test
