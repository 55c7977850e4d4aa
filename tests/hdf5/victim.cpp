// SPDX-License-Identifier: Apache-2.0
// Steps and saves until kill_test.cpp kills it. Arguments: the file; "foreground" or "background";
// and MPI's threads, "multiple" or "funneled", or "none" for no MPI.

#include "hdf5/victim.hpp"

#include <unistd.h>

#include <filesystem>
#include <string>

namespace {

/// Prints a line in one write, as the ranks share a pipe.
void say(std::string line) {
  line += '\n';
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) _exit(1);
}

[[noreturn]] void step_and_save(const std::string& path, bool in_background) {
  const fusestep::test::VictimModel model;
#if FUSESTEP_HAS_MPI
  int started = 0;
  MPI_Initialized(&started);
  fusestep::Optimizer optimizer =
      started == 0 ? model.optimizer()
                   : fusestep::Optimizer(Kokkos::DefaultExecutionSpace(), {model.group()}, {},
                                         {.comm = MPI_COMM_WORLD});
#else
  fusestep::Optimizer optimizer = model.optimizer();
#endif
  if (std::filesystem::exists(path)) fusestep::load(optimizer, path);
  say("process " + std::to_string(getpid()));
  for (fusestep::BackgroundSaver saver;;) {
    optimizer.step();
    const fusestep::SaveResult result =
        in_background ? saver.save(optimizer, path) : fusestep::save(optimizer, path);
    saver.wait();
    say("saved " + std::to_string(optimizer.report().steps) + ' ' + result.foreground_reason);
  }
}

}  // namespace

// Its parent starts it without the options that would tell Open MPI's leaks from ours.
extern "C" int __lsan_is_turned_off() { return 1; }  // NOLINT: LeakSanitizer's name

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  alarm(300);  // in case nobody kills it; a SYCL device may first compile for a minute
#if FUSESTEP_HAS_MPI
  if (const std::string threads = argv[3]; threads != "none") {
    int granted = 0;
    MPI_Init_thread(&argc, &argv, threads == "multiple" ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED,
                    &granted);
  }
#endif
  Kokkos::initialize();
  step_and_save(argv[1], std::string(argv[2]) == "background");
} catch (const std::exception& error) {
  say(std::string("error ") + error.what());
  return 1;
}
