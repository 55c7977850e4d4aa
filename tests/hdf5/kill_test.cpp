// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/fixtures.hpp"
#include "hdf5/victim.hpp"

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <sstream>
#include <thread>

namespace fusestep::test {
namespace {

constexpr int most_ranks = FUSESTEP_HAS_MPI ? 2 : 1;

struct Death {
  std::int64_t last_saved = 0;  ///< the latest step whose save had returned on some rank
  std::string output;
};

/// Waits until a save has its unfinished file beside the checkpoint, for five seconds at most.
void wait_for_unfinished_file(const std::string& folder) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  while (names_in(folder).size() < 2 && std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

/// Lets a victim save once, then kills one of its ranks during one of the next few saves. With a
/// `watched_folder`, the kill waits until a file is being written there.
Death kill_victim(const std::string& arguments, int ranks, Random& random,
                  const std::string& watched_folder = {}) {
  const std::string launcher =
      ranks > 1 ? FUSESTEP_LOCATED(FUSESTEP_MPIEXEC) + ' ' + std::to_string(ranks) : "exec";
  const std::string command =
      launcher + ' ' + FUSESTEP_LOCATED(FUSESTEP_VICTIM) + ' ' + arguments + " 2>&1";
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  REQUIRE(pipe != nullptr);
  Death death;
  std::vector<pid_t> processes;
  bool killed = false;
  for (std::array<char, 1000> line{}; std::fgets(line.data(), line.size(), pipe) != nullptr;) {
    death.output += line.data();
    std::string word;
    std::int64_t number = 0;
    std::istringstream(line.data()) >> word >> number;
    if (word == "process") processes.push_back(static_cast<pid_t>(number));
    if (word == "saved") death.last_saved = std::max(death.last_saved, number);
    if (!killed && death.last_saved > 0 && std::ssize(processes) == ranks) {
      std::this_thread::sleep_for(std::chrono::microseconds(random.below(30'000)));
      if (!watched_folder.empty()) wait_for_unfinished_file(watched_folder);
      killed = kill(processes[random.below(ranks)], SIGKILL) == 0;
    }
  }
  pclose(pipe);
  INFO(death.output);
  REQUIRE(killed);
  return death;
}

/// Every second victim has several ranks, and half save in the background. Each resumes from what
/// the one before it left.
void check_kills(int count) {
  const Scratch scratch;
  const std::string path = scratch / "run.h5";
  const VictimModel model;
  Optimizer optimizer = model.optimizer();
  Random random(count);
  int inside_a_save = 0;
  for (int index = 0; index < count; ++index) {
    CAPTURE(index);
    const int ranks = index % 2 == 1 ? most_ranks : 1;
    const std::string mode = index / 2 % 2 == 0 ? " foreground" : " background";
    // How many kills at random times land inside a save depends on the disk, so half are aimed.
    const Death death = kill_victim(path + mode + (ranks > 1 ? " multiple" : " none"), ranks,
                                    random, index / 4 % 2 == 1 ? scratch.path() : "");
    if (names_in(scratch.path()).size() > 1) ++inside_a_save;

    load(optimizer, path);
    const std::int64_t steps = optimizer.report().steps;
    REQUIRE(steps >= death.last_saved);
    REQUIRE(std::ranges::count(Array(model.weight).read(), -static_cast<double>(steps)) == 200'000);
  }
  if (count > 100) CHECK(inside_a_save > count / 2);
  save(optimizer, path);
  CHECK(names_in(scratch.path()) == Names{"run.h5"});
}

}  // namespace

TEST_CASE("after a kill the path holds a whole checkpoint, and the next save works") {
  check_kills(4);
}

TEST_CASE("the same for 2,000 kills", "[.all_kills]") { check_kills(2000); }

#if FUSESTEP_HAS_MPI
TEST_CASE("without MPI_THREAD_MULTIPLE a background save is done at once, and says so") {
  const Scratch scratch;
  Random random(1);
  const Death death = kill_victim(scratch / "run.h5" + " background funneled", 2, random);
  CHECK(mentions(death.output, {"saved 1 MPI was not started with MPI_THREAD_MULTIPLE"}));
}
#endif

}  // namespace fusestep::test
