// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/folder.hpp"
#include "checkpoint/fixtures.hpp"
#include "hdf5/faults.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <future>
#include <set>

namespace fusestep::test {
namespace {

namespace fs = std::filesystem;

struct ThreeSaved : Saved {
  ThreeSaved() {
    for (int epoch = 1; epoch <= 3; ++epoch) paths.push_back(save(source.optimizer, folder).path);
  }

  Folder folder{scratch / "folder", 3};
  Names paths;
};

}  // namespace

TEST_CASE_METHOD(ThreeSaved, "damaged files do not count as kept, for a later job either") {
  for (const int k : {1, 2}) fs::resize_file(paths[k], 3000);
  CHECK(load(target.optimizer, folder, files_settings).path == paths[0]);
  for (int count = 0; count < 2; ++count) save(target.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"1", "2", "3", "4", "5"});
  save(target.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"2", "3", "4", "5", "6"});
}

TEST_CASE_METHOD(ThreeSaved, "a run that finds one of its own files damaged leaves it") {
  fs::resize_file(paths[2], 3000);
  CHECK(load(source.optimizer, folder).path == paths[1]);
  for (int count = 0; count < 2; ++count) save(source.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"2", "3", "4", "5"});
}

TEST_CASE_METHOD(ThreeSaved, "a passing fault in a load does not keep a good file for ever") {
  {
    const Faults faults({.folder = paths[0], .on_call = [](const FileCall& call) {
                           return call.name == "pread" ? EACCES : 0;
                         }});
    CHECK(refused([&] { load(source.optimizer, paths[0]); }, {"Permission denied"}));
  }
  save(source.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"2", "3", "4"});
}

TEST_CASE_METHOD(ThreeSaved, "a fault that lasts raises, and is not taken for damage") {
  const auto [fault, words] = GENERATE(table<int, std::string>(
      {{moves_nothing, "ends it at byte"}, {ENOMEM, "Cannot allocate"}, {ESTALE, "Stale file"}}));
  const std::int64_t middle = static_cast<std::int64_t>(fs::file_size(paths[2])) / 2;
  const Faults faults({.folder = paths[2], .on_call = [&, result = fault](const FileCall& call) {
                         return call.offset > middle ? result : 0;
                       }});
  CHECK(refused([&] { load(target.optimizer, folder, files_settings); }, {paths[2], words}));
}

TEST_CASE_METHOD(Saved, "a handle that goes stale is not exchanged for that of a newer file") {
  train(source, problem, 7, 10);
  const std::string newer = save(source.optimizer, scratch / "newer.h5").path;
  const Readout before = lasting_state(target);
  int reads = 0;
  const Faults faults({.folder = path, .on_call = [&](const FileCall& call) {
                         if (call.name != "pread") return 0;
                         if (++reads == 3) fs::rename(newer, path);
                         return reads == 3 || call.path.ends_with("(deleted)") ? ESTALE : 0;
                       }});
  CHECK(refused([&] { load(target.optimizer, path, files_settings); }, {"Stale file"}));
  CHECK(same_bits(lasting_state(target), before));
}

TEST_CASE_METHOD(Saved, "two jobs that save to one folder at once take different numbers") {
  const Folder folder{scratch / "folder", 5};
  std::promise<void> release;
  const Faults slow(
      {.on_sync = [&, released = release.get_future().share(), caller = gettid()](int) {
        if (gettid() != caller) released.wait();
        return 0;
      }});
  std::array<BackgroundSaver, 2> jobs;
  const std::string first = jobs[0].save(source.optimizer, folder, {.values = {{"job", 0}}}).path;
  const std::string second = jobs[1].save(source.optimizer, folder, {.values = {{"job", 1}}}).path;
  release.set_value();
  for (BackgroundSaver& job : jobs) job.wait();
  CHECK(load(target.optimizer, first, files_settings).values.at("job") == Value(0));
  CHECK(load(target.optimizer, second, files_settings).values.at("job") == Value(1));
}

TEST_CASE("of many that race for a folder's next number, each gets its own") {
  const Scratch scratch;
  std::vector<std::future<Names>> jobs;
  jobs.reserve(4);
  for (int job = 0; job < 4; ++job) {
    jobs.push_back(std::async(std::launch::async, [&] {
      Names taken;
      detail::Lineage lineage;
      for (int count = 0; count < 25; ++count) {
        const auto file = detail::hdf5::start_checkpoint_in(scratch.path(), {}, lineage);
        detail::hdf5::commit_checkpoint(*file, {}, 1000, lineage);
        taken.push_back(file->target().filename());
      }
      return taken;
    }));
  }
  std::multiset<std::string> all;
  for (auto& job : jobs) {
    const Names taken = job.get();
    all.insert(taken.begin(), taken.end());
  }
  CHECK(std::set(all.begin(), all.end()).size() == 100);
  CHECK(numbers_in(scratch.path()).size() == 100);
}

TEST_CASE_METHOD(Saved, "a save removes the partial files of dead jobs, and of no others") {
  const Folder folder{scratch / "folder"};
  const pid_t child = fork();
  if (child == 0) {
    detail::Lineage lineage;
    const auto file = detail::hdf5::start_checkpoint_in(folder.path, {}, lineage);
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  REQUIRE(names_in(folder.path).size() == 1);
  save(source.optimizer, folder);
  CHECK(numbers_in(folder.path) == Names{"1"});
  CHECK(names_in(folder.path).size() == 2);  // with its label

  const std::string elsewhere = folder.path + "/.fusestep-n000002-1-1-1.partial";
  write_file(elsewhere, "");
  CHECK(save(source.optimizer, folder).path.ends_with("000003.h5"));
  fs::last_write_time(elsewhere, fs::last_write_time(elsewhere) - std::chrono::hours(1));
  save(source.optimizer, folder);
  CHECK_FALSE(fs::exists(elsewhere));
}

TEST_CASE_METHOD(ThreeSaved, "a folder's numbers may have any length") {
  const auto [number, next] = GENERATE(
      table<std::string, std::string>({{"202612251900", "202612251901"},
                                       {"999999", "1000000"},
                                       {"99999999999999999999", "100000000000000000000"}}));
  const std::string renamed = folder.path + "/checkpoint-" + number + ".h5";
  fs::rename(paths[0], renamed);
  CHECK(load(target.optimizer, folder, files_settings).path == renamed);
  CHECK(save(source.optimizer, folder).path == folder.path + "/checkpoint-" + next + ".h5");
}

TEST_CASE_METHOD(Saved, "a link to nothing is written through, and is no empty folder") {
  fs::create_symlink("next.h5", scratch / "latest.h5");
  save(source.optimizer, scratch / "latest.h5");
  CHECK(fs::is_symlink(scratch / "latest.h5"));
  CHECK(read_file(scratch / "next.h5") == read_file(path));

  fs::create_symlink("unmounted", scratch / "link");
  for (const char* name : {"link", "link/", "link/run"}) {
    CHECK(refused([&] { load(target.optimizer, Folder{scratch / name}, files_settings); },
                  {"link to unmounted"}));
    CHECK(refused([&] { save(source.optimizer, Folder{scratch / name}); }, {"link to unmounted"}));
  }
}

}  // namespace fusestep::test
