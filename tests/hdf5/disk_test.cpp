// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/fixtures.hpp"
#include "hdf5/faults.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <hdf5.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <future>

namespace fusestep::test {

namespace fs = std::filesystem;

TEST_CASE_METHOD(Saved, "a full disk raises and keeps the old file") {
  const std::string before = read_file(path);
  train(source, problem, 7, 9);
  const int room = GENERATE(0, 100, 5000);
  const auto save_to_full_disk = [&] {
    const FullDisk full(room);
    save(source.optimizer, path);
  };
  CHECK(refused(save_to_full_disk, {path, "File too large"}));
  CHECK(read_file(path) == before);
  CHECK(names_in(scratch.path()) == Names{"run.h5"});
  save(source.optimizer, path);
  load(target.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "a place that cannot be written raises and keeps the old file") {
  const std::string before = read_file(path);
  const auto save_to = [&](const Location& location) {
    return [&, location] { save(source.optimizer, location); };
  };
  CHECK(refused(save_to(scratch / "absent/run.h5"), {"absent", "No such file"}));
  CHECK(refused(save_to(scratch.path()), {"not a regular file"}));
  CHECK(refused(save_to(""), {"empty"}));
  CHECK(refused(save_to(Folder{path}), {path, "Not a directory"}));
  CHECK(refused(save_to(Folder{scratch.path(), 0}), {"keep", "at least 1"}));

  // Permissions do not bind root.
  const bool root = geteuid() == 0;
  fs::permissions(scratch.path(), fs::perms{0555});
  if (root && seteuid(65534) != 0) SKIP("this process cannot give up being root");
  const std::string error = error_of(save_to(path));
  if (root) REQUIRE(seteuid(0) == 0);
  fs::permissions(scratch.path(), fs::perms{0700});
  CHECK(mentions(error, {"Permission denied"}));
  CHECK(read_file(path) == before);
}

TEST_CASE_METHOD(Saved, "the file is synced before it gets its name, and its folder after") {
  const std::string before = read_file(path);
  train(source, problem, 7, 9);
  {
    const Faults failing({.on_sync = [](int) { return EIO; }});
    CHECK(refused([&] { save(source.optimizer, path); }, {"sync", "Input/output error"}));
  }
  Names events;
  const Faults watching({.on_sync = [&](int descriptor) {
    struct stat facts{};
    fstat(descriptor, &facts);
    const std::string event = (S_ISDIR(facts.st_mode) ? "folder, " : "file, ") +
                              std::string(read_file(path) == before ? "old" : "new");
    if (events.empty() || events.back() != event) events.push_back(event);
    return 0;
  }});
  save(source.optimizer, path);
  CHECK(events == Names{"file, old", "folder, new"});
}

TEST_CASE_METHOD(Saved, "a save keeps a link and the permissions of the file behind it") {
  fs::create_symlink("run.h5", scratch / "latest.h5");
  fs::permissions(path, fs::perms{0600});
  save(source.optimizer, scratch / "latest.h5", {.values = {{"new", 1}}});
  CHECK(fs::is_symlink(scratch / "latest.h5"));
  CHECK(fs::status(path).permissions() == fs::perms{0600});
  CHECK(load(target.optimizer, path, files_settings).values.contains("new"));
}

TEST_CASE_METHOD(Saved, "a file system without locks serves") {
  const Faults faults({.no_locks = true});
  hid_t plain = H5I_INVALID_HID;
  H5E_BEGIN_TRY { plain = H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT); }
  H5E_END_TRY
  CHECK(plain < 0);  // shows that the injected fault takes effect
  save(source.optimizer, path);
  load(target.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "a folder keeps the last K, and resumes from the newest that is whole") {
  const Folder folder{scratch / "deep/er/", 3};
  CHECK_FALSE(load(target.optimizer, folder, files_settings).loaded);
  Names paths;
  for (int epoch = 1; epoch <= 5; ++epoch) {
    paths.push_back(save(source.optimizer, folder, {.values = {{"epoch", epoch}}}).path);
    write_file(folder.path + "checkpoint-1.h5", "not ours");
  }
  CHECK(numbers_in(folder.path) == Names{"3", "4", "5", "1"});
  CHECK(load(target.optimizer, folder, files_settings).values.at("epoch") == Value(5));

  fs::resize_file(paths[4], 3000);
  std::string bytes = read_file(paths[3]);
  const auto weight = static_cast<float>(source.weights("adam.0")[0]);
  bytes.at(bytes.find({reinterpret_cast<const char*>(&weight), sizeof(weight)})) ^= 1;
  write_file(paths[3], bytes);
  const LoadResult result = load(target.optimizer, folder, files_settings);
  CHECK(result.loaded);
  CHECK(result.path == paths[2]);
  CHECK(result.values.at("epoch") == Value(3));
  REQUIRE(result.passed_over.size() == 2);
  CHECK(result.passed_over[0].path == paths[4]);
  CHECK(mentions(result.passed_over[0].reason, {"truncated"}));
  CHECK(mentions(result.passed_over[1].reason, {"adam.0", "checksum"}));

  // Neither of these may look like a fresh start.
  Rig stranger(one_group(Adam{}, {{"other", {1}}}));
  CHECK(refused([&] { load(stranger.optimizer, folder); }, {"no tensor", "other"}));
  write_file(paths[2], "");
  CHECK(refused([&] { load(target.optimizer, folder, files_settings); },
                {paths[2], paths[3], paths[4]}));
}

TEST_CASE_METHOD(Saved, "a read that fails raises, and is no reason to resume from an older file") {
  const Folder folder{scratch / "folder"};
  save(source.optimizer, folder);
  const std::string newest = save(source.optimizer, folder).path;
  int reads = 0;
  int failing = -1;
  const Faults faults({.on_read = [&] { return reads++ == failing ? EIO : 0; }});
  CHECK(load(target.optimizer, fs::path(newest), files_settings).loaded);
  const int total = reads;
  REQUIRE(total > 10);
  for (failing = 0; failing < total; ++failing) {
    CAPTURE(failing);
    reads = 0;
    std::string loaded = newest;  // HDF5 does without some reads, or repeats them
    const std::string error =
        error_of([&] { loaded = load(target.optimizer, folder, files_settings).path; });
    CHECK(loaded == newest);
    if (!error.empty()) CHECK(mentions(error, {newest, "Input/output error"}));
  }
}

TEST_CASE_METHOD(Saved,
                 "training goes on during a background save, which holds the earlier state") {
  const TunedFiles tuned({.direct = GENERATE(true, false)});
  const std::string later = scratch / "later.h5";
  std::promise<void> release;
  const Faults slow({.on_sync = [released = release.get_future().share()](int) {
    released.wait();
    return 0;
  }});
  BackgroundSaver saver;
  const SaveResult result = saver.save(source.optimizer, later);
  train(source, problem, 7, 12);
  CHECK(result.in_background);
  CHECK_FALSE(fs::exists(later));
  release.set_value();
  saver.wait();
  CHECK(read_file(later) == read_file(path));
}

TEST_CASE_METHOD(Saved, "a background save's error surfaces once, at the wait or the next save") {
  BackgroundSaver saver;
  saver.wait();
  CHECK(refused([&] { saver.save(source.optimizer, scratch / "absent/run.h5"); },
                {"absent", "No such file"}));
  {
    const Faults failing({.on_sync = [](int) { return EIO; }});
    saver.save(source.optimizer, path);
    CHECK(refused([&] { saver.wait(); }, {path, "Input/output error"}));
    saver.wait();
    saver.save(source.optimizer, path);
    CHECK(refused([&] { saver.save(source.optimizer, scratch / "next.h5"); }, {path}));
  }

  const Folder folder{scratch / "folder", 2};
  for (int i = 0; i < 3; ++i) saver.save(source.optimizer, folder);
  saver = BackgroundSaver();  // lets the last one end
  CHECK(numbers_in(folder.path) == Names{"2", "3"});
}

}  // namespace fusestep::test
