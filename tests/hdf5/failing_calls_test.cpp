// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/shared_fixtures.hpp"
#include "formats/hash.hpp"
#include "hdf5/faults.hpp"

#include <catch2/catch_test_macros.hpp>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <iostream>

// Each call to the file system fails in turn, on one rank at a time, as SQLite tests itself.

namespace fusestep::test {
namespace {

namespace fs = std::filesystem;

struct Fault {
  int kind;
  bool lasts;  ///< for all later calls too
};

const std::vector<Fault> all_faults{
    {EIO, false},        {ESTALE, false},        {ENOSPC, false},
    {EACCES, false},     {ENOMEM, false},        {EINTR, false},
    {moves_half, false}, {moves_nothing, false}, {reads_wrong_bytes, false},
    {EROFS, true},       {moves_half, true}};

bool on_any_rank(bool own) {
  int flag = own ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &flag, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  return flag != 0;
}

/// Runs `prepare`, `work` under a fault and `check(error)`, for every `stride`-th pair of a call
/// and a fault.
void fail_in_turn(const std::string& folder, int stride, const std::function<void()>& prepare,
                  const std::function<void()>& work,
                  const std::function<void(const std::string& error)>& check) {
  int runs = 0;
  int errors = 0;
  for (int rank = 0; rank < world_size(); ++rank) {
    for (int pair = rank % stride;; pair += stride) {
      const int failing = pair / static_cast<int>(all_faults.size());
      const Fault fault = all_faults[pair % all_faults.size()];
      prepare();
      std::atomic<int> calls = 0;
      std::string name;
      std::string error;
      {
        const Faults faults({.folder = folder, .on_call = [&](const FileCall& call) {
                               if (world_rank() != rank) return 0;
                               const int number = calls++;
                               if (number == failing) name = call.name;
                               return number == failing || (fault.lasts && number > failing)
                                          ? fault.kind
                                          : 0;
                             }});
        error = error_of(work);
      }
      if (!on_any_rank(calls > failing)) break;
      CAPTURE(rank, failing, name, fault.kind, fault.lasts, error);
      CHECK(same_on_all_ranks({static_cast<double>(detail::hash_text(error) >> 16U)}));
      check(error);
      ++runs;
      errors += error.empty() ? 0 : 1;
    }
  }
  CHECK(errors > 0);
  CHECK(errors < runs);
  if (stride == 1 && world_rank() == 0)
    std::cout << runs << " runs, of which " << errors << " raised\n";
}

struct Failing : Shared {
  Failing() {
    for (std::string* bytes : {&older, &newer}) {
      train(source, problem, bytes == &older ? 0 : 3, bytes == &older ? 3 : 6, world_rank());
      save(source.optimizer, path);
      *bytes = read_file(path);
      MPI_Barrier(MPI_COMM_WORLD);
    }
  }

  /// Starts afresh with these files.
  void fill(const std::map<std::string, std::string>& files) const {
    MPI_Barrier(MPI_COMM_WORLD);
    on_first(1, [&](MPI_Comm) {
      fs::remove_all(place);
      fs::create_directory(place);
      for (const auto& [name, bytes] : files) write_file(place + '/' + name, bytes);
    });
  }

  void check_saves(int stride) {
    const SaveOptions options{.writers = 3};
    fail_in_turn(
        place, stride, [&] { fill({{"run.h5", older}}); },
        [&] { save(source.optimizer, place + "/run.h5", options); },
        [&](const std::string& error) {
          const std::string found = read_file(place + "/run.h5");
          CHECK((found == newer || (found == older && !error.empty())));
        });
    BackgroundSaver saver;
    fail_in_turn(
        place, stride, [&] { fill({{"checkpoint-000001.h5", older}}); },
        [&] {
          saver.save(source.optimizer, Folder{place, 1}, options);
          saver.wait();
        },
        [&](const std::string& error) {
          const std::string added = place + "/checkpoint-000002.h5";
          if (error.empty() || fs::exists(added)) CHECK(read_file(added) == newer);
          if (!error.empty()) CHECK(read_file(place + "/checkpoint-000001.h5") == older);
        });
  }

  void check_loads(int stride) {
    const Readout expected = lasting_state(source);
    Rig target(problem, Sharding{.ranks_per_node = 2});
    std::string loaded;
    fail_in_turn(
        place, stride,
        [&] {
          fill({{"checkpoint-000001.h5", older}, {"checkpoint-000002.h5", newer}});
          load(target.optimizer, place + "/checkpoint-000001.h5");
        },
        [&] { loaded = load(target.optimizer, Folder{place}).path; },
        [&](const std::string& error) {
          CHECK(read_file(place + "/checkpoint-000002.h5") == newer);
          if (!error.empty()) return;
          CHECK(loaded == place + "/checkpoint-000002.h5");
          CHECK(same_bits(lasting_state(target), expected));
        });
  }

  // In the body of a test, this makes nvcc 13.0 loop for ever.
  void check_misreading() {
    const Faults faults({.folder = place + "/checkpoint-000002.h5", .on_call = [](const FileCall&) {
                           return world_rank() > 0 ? reads_wrong_bytes : 0;
                         }});
    CHECK(refused_on_all_ranks([&] { load(source.optimizer, Folder{place}); },
                               {"000002", "reads differently"}));
  }

  TunedFiles few_domains{{.domain = 1500}};
  std::string place = folder + "/place";
  Rig source{problem, Sharding{}};
  std::string older;
  std::string newer;
};

}  // namespace

TEST_CASE_METHOD(Failing,
                 "whichever call of a save fails, the ranks agree and a whole file is left") {
  check_saves(7);
}

TEST_CASE_METHOD(Failing,
                 "whichever call of a load fails, it takes the newest file or raises on all") {
  check_loads(7);
}

TEST_CASE_METHOD(Failing, "the same for every call and fault", "[.all_failures]") {
  check_saves(1);
  check_loads(1);
}

TEST_CASE_METHOD(Failing, "a rank that always reads other bytes does not make a file damaged") {
  fill({{"checkpoint-000001.h5", older}, {"checkpoint-000002.h5", newer}});
  check_misreading();
}

}  // namespace fusestep::test
