// SPDX-License-Identifier: Apache-2.0
// Which files a save removes from a folder, and which a load takes.

#include "checkpoint/fixtures.hpp"
#include "hdf5/faults.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>

namespace fusestep::test {
namespace {

namespace fs = std::filesystem;

/// A run whose one weight falls by `pace` before each save.
struct Job {
  explicit Job(double own_pace = 1) : pace(own_pace) {}

  void train_and_save(const Folder& folder, int saves) {
    for (int count = 0; count < saves; ++count) {
      rig.step({{"w", {pace}}});
      save(rig.optimizer, folder);
    }
  }
  double resume(const Location& location) {
    load(rig.optimizer, location);
    return rig.weights("w")[0];
  }

  double pace;
  Rig rig{one_group(Sgd{.lr = 1}, {{"w", {0}}})};
};

/// While it lives, the process is this rank of a job, as torchrun would say.
struct AsRank {
  explicit AsRank(int rank) { setenv("RANK", std::to_string(rank).c_str(), 1); }
  AsRank(const AsRank&) = delete;
  AsRank& operator=(const AsRank&) = delete;
  ~AsRank() { unsetenv("RANK"); }
};

struct InFolder {
  [[nodiscard]] std::string file(int number) const {
    return folder.path + "/checkpoint-" + std::to_string(1'000'000 + number).substr(1) + ".h5";
  }

  Scratch scratch;
  Folder folder{scratch / "folder", 2};
};

}  // namespace

TEST_CASE_METHOD(InFolder, "a requeued job goes on pruning its own files, in all its folders") {
  const Folder milestones{scratch / "milestones", 1};
  for (int count = 0; count < 3; ++count) {
    Job job;
    CHECK(job.resume(folder) == -3 * count);
    job.train_and_save(milestones, 1);
    job.train_and_save(folder, 2);
  }
  CHECK(numbers_in(folder.path) == Names{"5", "6"});
  CHECK(numbers_in(milestones.path) == Names{"3"});
  CHECK(names_in(folder.path).size() == 4);  // with a label for each
}

TEST_CASE_METHOD(InFolder, "the files of other runs, foreign ones and protected ones all stay") {
  Job().train_and_save(folder, 2);
  write_file(file(100), "foreign");
  Job job;
  SECTION("without a load") {}
  SECTION("after a load of weights alone") {
    load(job.rig.optimizer, file(2), {.restore = Restore::weights});
  }
  job.train_and_save(folder, 1);
  fs::permissions(file(101), fs::perms{0444});
  job.train_and_save(folder, 4);
  CHECK(numbers_in(folder.path) == Names{"1", "2", "100", "101", "104", "105"});
  CHECK(refused([&] { save(job.rig.optimizer, file(101)); }, {"read-only"}));
}

TEST_CASE_METHOD(InFolder, "a run that starts from an older file leaves the newer ones") {
  Job().train_and_save({folder.path, 4}, 4);
  Job branch(10);
  branch.resume(file(2));
  branch.train_and_save(folder, 2);
  CHECK(numbers_in(folder.path) == Names{"3", "4", "5", "6"});
}

TEST_CASE_METHOD(InFolder, "a run that diverges to infinity keeps its last finite checkpoint") {
  const bool in_background = GENERATE(false, true);
  const double masked = GENERATE(0.0, -infinity);
  Rig rig(one_group(Sgd{.lr = 1}, {{"w", {masked, 0, 0}}}, {.skip_non_finite = true}));
  BackgroundSaver saver;
  for (const double gradient : {1.0, 3e38, 3e38, infinity, infinity, infinity}) {
    rig.step({{"w", {0, gradient, gradient}}});
    in_background ? saver.save(rig.optimizer, folder) : save(rig.optimizer, folder);
  }
  saver.wait();
  CHECK(numbers_in(folder.path) == Names{"2", "5", "6"});
  CHECK(names_in(folder.path).size() == 5);
}

TEST_CASE_METHOD(InFolder, "a file that was copied over one of the run's stays") {
  Job job;
  job.train_and_save(folder, 2);
  Job other(10);
  other.train_and_save({scratch / "other"}, 1);
  write_file(file(1),
             GENERATE(false, true) ? "notes" : read_file(scratch / "other/checkpoint-000001.h5"));
  for (const int number : {1, 2})  // the second is only touched
    fs::last_write_time(file(number), fs::file_time_type::clock::now() + std::chrono::seconds(1));
  job.train_and_save(folder, 3);
  CHECK(numbers_in(folder.path) == Names{"1", "4", "5"});
}

TEST_CASE_METHOD(InFolder, "a label does not pass to another file that takes its number") {
  Job().train_and_save(folder, 2);
  const Folder other{scratch / "other", 2};
  Job(10).train_and_save(other, 2);
  for (const int number : {1, 2}) {
    fs::copy(other.path / fs::path(file(number)).filename(), file(number),
             fs::copy_options::overwrite_existing);
  }
  Job job;
  CHECK(job.resume(folder) == -20);
  job.train_and_save(folder, 3);
  CHECK(numbers_in(folder.path) == Names{"1", "4", "5"});
}

TEST_CASE_METHOD(InFolder,
                 "a run that resumes from an earlier release's file prunes that release's files") {
  fs::create_directory(folder.path);
  for (const int number : {2, 3, 4})
    fs::copy(FUSESTEP_LOCATED(FUSESTEP_KEPT_FILES) + "/version_1.h5", file(number));
  write_file(file(1), "foreign");
  Rig rig(version_1_problem());
  const LoadResult result = load(rig.optimizer, folder);
  CHECK(std::ranges::count(result.replaced_settings,
                           "clip_eps is 0 in the program and 1e-06 in the file") == 1);
  save(rig.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"1", "4", "5"});
}

TEST_CASE_METHOD(InFolder,
                 "pruning reads no checkpoint, and waits until the new name is on the disk") {
  Job job;
  job.train_and_save(folder, 2);
  int reads = 0;
  bool can_sync = false;
  const Faults faults(
      {.folder = folder.path, .on_call = [&](const FileCall& call) {
         reads +=
             call.name == "pread" || (call.name == "open" && call.path.ends_with(".h5")) ? 1 : 0;
         return call.name == "fsync" && call.path == folder.path && !can_sync ? EIO : 0;
       }});
  job.train_and_save(folder, 1);
  CHECK(numbers_in(folder.path) == Names{"1", "2", "3"});
  can_sync = true;
  job.train_and_save(folder, 1);
  CHECK(numbers_in(folder.path) == Names{"3", "4"});
  CHECK(reads == 0);
}

TEST_CASE_METHOD(InFolder, "a rename that NFS has made and then reports as failed is no error") {
  const Faults faults({.folder = folder.path, .on_call = [&](const FileCall& call) {
                         if (call.name != "rename" || link(call.path.c_str(), file(1).c_str()) != 0)
                           return 0;
                         return ENOENT;
                       }});
  Job().train_and_save(folder, 1);
  CHECK(Job().resume(folder) == -1);
}

TEST_CASE_METHOD(InFolder, "unsharded ranks that save to one folder each get their own state") {
  for (int count = 0; count < 2; ++count) {
    std::array jobs{Job(1), Job(10)};
    for (const int rank : {0, 1}) {
      const AsRank as(rank);
      CHECK(jobs.at(rank).resume(folder) == -2 * count * jobs.at(rank).pace);
    }
    for (const int rank : {0, 1, 1, 0}) {
      const AsRank as(rank);
      jobs.at(rank).train_and_save(folder, 1);
    }
  }
  CHECK(numbers_in(folder.path) == Names{"5", "6", "7", "8"});
  const AsRank as(2);
  CHECK(refused([&] { Job().resume(folder); }, {"several ranks", "rank 2", "folder of its own"}));
}

TEST_CASE_METHOD(InFolder, "a rank that has loaded another's file does not remove it") {
  Job().train_and_save(folder, 1);
  const AsRank as(1);
  Job late(10);
  late.resume(folder);
  late.train_and_save(folder, 3);
  CHECK(numbers_in(folder.path) == Names{"1", "3", "4"});
}

TEST_CASE_METHOD(InFolder, "a copy without hidden files gives no rank another's state") {
  const bool differ = GENERATE(false, true);
  for (const int rank : {1, 0}) {
    const AsRank as(rank);
    Job(differ ? 1 + rank : 1).train_and_save(folder, 1);
  }
  for (const std::string& name : names_in(folder.path)) {
    if (name.starts_with('.')) fs::remove(folder.path / fs::path(name));
  }
  const AsRank as(1);
  if (differ) {
    CHECK(refused([&] { Job().resume(folder); }, {"several ranks", "hidden files"}));
  } else {
    CHECK(Job().resume(folder) == -1);
  }
}

TEST_CASE_METHOD(InFolder, "replicas all get the newest state, whichever of them have saved") {
  folder.keep = 1;
  const bool all_save = GENERATE(false, true);
  for (int rank = 0; rank < (all_save ? 2 : 1); ++rank) {
    const AsRank as(rank);
    Job().train_and_save(folder, 3 - rank);  // the job was killed before rank 1's last save
  }
  for (int rank = 0; rank < 3; ++rank) {
    const AsRank as(rank);
    CHECK(Job().resume(folder) == -3);
  }
}

}  // namespace fusestep::test
