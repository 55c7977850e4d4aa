// SPDX-License-Identifier: Apache-2.0
#include "support/ranks.hpp"
#include "support/tools.hpp"

#include <Kokkos_Core.hpp>
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>

#include <mpi.h>

#include <iostream>

namespace {

/// A rank that has failed may have left out a collective call, so the others would wait for ever.
class StopAtFailure : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCasePartialEnded(const Catch::TestCaseStats& stats, std::uint64_t /*part*/) override {
    if (stats.totals.assertions.failed == 0) return;
    std::cout << "Rank " << fusestep::test::world_rank() << " failed: " << stats.testInfo->name
              << std::endl;  // NOLINT(performance-avoid-endl): MPI_Abort does not flush
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(StopAtFailure)

int main(int argc, char** argv) {
  int thread_support = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &thread_support);
  int status = 0;
  {
    fusestep::test::install_tools();
    const Kokkos::ScopeGuard kokkos(argc, argv);
    Catch::Session session;
    // All ranks must run the same cases in the same order.
    session.configData().runOrder = Catch::TestRunOrder::LexicographicallySorted;
    session.configData().rngSeed = 1;
    status = session.run(argc, argv);
  }
  MPI_Finalize();
  return status;
}
