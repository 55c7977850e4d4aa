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

/// Whether tests must keep device pointers from MPI, because device memory is poisoned (see
/// tools.hpp) or this MPI cannot reach it.
bool mpi_must_stage();
/// Completes `sharding` for a test. The communicator defaults to MPI_COMM_WORLD, and the transport
/// to the tree. MPI is given device pointers, unless `sharding` forbids it or `mpi_must_stage` is
/// true. Rig and Twin call this themselves.
Sharding on_world(Sharding sharding = {});

// The functions below are collective.

/// Checks that this rank holds the same values as rank 0.
Verdict same_on_all_ranks(const Values& values);
/// `action` throws the same fusestep::Error on every rank, and its text holds all of `words`.
Verdict refused_on_all_ranks(const std::function<void()>& action,
                             const std::vector<std::string>& words);

}  // namespace fusestep::test
