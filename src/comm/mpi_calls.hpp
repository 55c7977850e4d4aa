// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <mpi.h>

#include <functional>
#include <memory>

namespace fusestep::detail {

bool mpi_is_running();
/// Throws unless MPI is running. Most of MPI's functions would abort the process instead.
void check_mpi_is_running();
/// Throws a CommunicationError for a failure.
void check_mpi(int status, const char* function);
/// See Channel::at_finalize.
std::shared_ptr<void> run_at_finalize(const std::function<void()>& action);

}  // namespace fusestep::detail

/// Calls one of MPI's functions, and raises its failure.
#define FUSESTEP_MPI(function, ...) check_mpi(function(__VA_ARGS__), #function)
