// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/fixtures.hpp"
#include "hdf5/format/hdf5.hpp"
#include "support/twin.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <nlohmann/json.hpp>

#include <sys/stat.h>

#include <bit>
#include <cmath>
#include <filesystem>

namespace fusestep::test {
namespace {

using detail::hdf5::Handle;
using detail::hdf5::make_space;

constexpr const char* moment_path = "/optimizers/optimizer/tensors/first_moment/adam.0";

Handle own(hid_t id) { return {id, "prepare a test's file"}; }

/// Lets HDF5, and none of our code, convert a dataset.
template <class T>
std::vector<T> read_dataset(const std::string& path, const std::string& name, hid_t type) {
  const Handle file = own(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT));
  const Handle dataset = own(H5Dopen2(*file, name.c_str(), H5P_DEFAULT));
  std::vector<T> values(H5Sget_simple_extent_npoints(*own(H5Dget_space(*dataset))));
  REQUIRE(H5Dread(*dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()) >= 0);
  return values;
}

void set_attribute(hid_t file, const char* object, const char* name, double value) {
  const Handle group = own(H5Oopen(file, object, H5P_DEFAULT));
  REQUIRE(H5Awrite(*own(H5Aopen(*group, name, H5P_DEFAULT)), H5T_NATIVE_DOUBLE, &value) >= 0);
}

void replace_moment(hid_t file, const Shape& shape, const std::function<void(hid_t)>& set_up) {
  const Handle creation = own(H5Pcreate(H5P_DATASET_CREATE));
  set_up(*creation);
  H5Ldelete(file, moment_path, H5P_DEFAULT);
  own(H5Dcreate2(file, moment_path, H5T_IEEE_F32LE, *make_space(shape), H5P_DEFAULT, *creation,
                 H5P_DEFAULT));
}

/// As docs/checkpoint-format.md defines it.
std::uint64_t documented_checksum(const std::vector<float>& elements) {
  std::vector<std::uint64_t> keys;
  for (std::uint64_t state = 0; keys.size() <= 1024 + elements.size() / 1024;) {
    std::uint64_t z = state += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    keys.push_back((z ^ (z >> 31)) | 1);
  }
  REQUIRE(keys[0] == 0xE220A8397B1DCDAF);  // SplitMix64's published first output
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    sum += std::bit_cast<std::uint32_t>(elements[i]) * (keys[i % 1024] & 0xFFFFFFFF) *
           keys[1024 + i / 1024];
  }
  return sum;
}

std::string corrupted(std::string bytes, Random& random) {
  const std::size_t at = random.below(bytes.size());
  const std::size_t length =
      std::min(1 + random.below(random.chance(0.5) ? 8 : 600), bytes.size() - at);
  switch (random.below(6)) {
    case 0: bytes[at] = static_cast<char>(bytes[at] ^ (1 << random.below(8))); break;
    case 1: bytes.resize(at); break;
    case 2: bytes.replace(at, length, length, random.chance(0.5) ? '\0' : '\xFF'); break;
    case 3:
      bytes.replace(at, length, bytes.substr(random.below(bytes.size() - length + 1), length));
      break;
    case 4: bytes.insert(at, length, 'x'); break;
    default:
      for (std::size_t i = 0; i < length; ++i) bytes[at + i] = static_cast<char>(random.below(256));
  }
  return bytes;
}

void check_corruptions(int count) {
  Saved saved;
  const Scratch& scratch = saved.scratch;
  const std::string& path = saved.path;
  Rig& target = saved.target;
  const std::string good = read_file(path);
  const std::string bad = scratch / "bad.h5";
  // The two optimizers are compared through their files, which hold the settings too.
  const auto file_of = [&](Rig& rig) {
    save(rig.optimizer, scratch / "probe.h5");
    return read_file(scratch / "probe.h5");
  };
  const std::string untouched = file_of(target);
  Rig reference(disguised(saved.problem));
  load(reference.optimizer, path, files_settings);
  REQUIRE(same_bits(lasting_state(reference), lasting_state(saved.source)));
  const std::string loaded = file_of(reference);
  int refusals = 0;
  for (int seed = 0; seed < count; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    write_file(bad, corrupted(good, random));
    if (!error_of([&] { load(target.optimizer, bad, files_settings); }).empty()) {
      ++refusals;
      continue;
    }
    REQUIRE(file_of(target) == loaded);
    write_file(bad, untouched);
    load(target.optimizer, bad, files_settings);
  }
  CHECK(refusals > count * 7 / 10);
  CHECK(file_of(target) == untouched);
}

}  // namespace

TEST_CASE_METHOD(Saved, "HDF5 alone reads every array, by name") {
  const auto read = [&](const std::string& kind, const std::string& name) {
    return read_dataset<double>(path, "/optimizers/optimizer/tensors/" + kind + '/' + name,
                                H5T_NATIVE_DOUBLE);
  };
  for (const char* name : {"adam.0", "lamb.0", "lion.0"}) {
    CHECK(same_bits(read("weight", name), source.weights(name)));
    CHECK(same_bits(read("first_moment", name), source.first_moment(name)));
  }
  for (const char* name : {"lamb.0", "lion.0"}) {
    CHECK(same_bits(read("master", name), source.state(name, State::master)));
  }
}

TEST_CASE("checksums are those of the format's page") {
  const Scratch scratch;
  Random random(2);
  Rig rig(one_group(Lion{}, {{"a", random.values(2500)}, {"b", random.values(3)}}));
  const TunedFiles tuned({.domain = 2803});
  export_weights(rig.optimizer, scratch / "weights.h5");
  const auto checksum_of = [&](const std::string& name) {
    return documented_checksum(read_dataset<float>(
        scratch / "weights.h5", "/optimizers/optimizer/tensors/weight/" + name, H5T_NATIVE_FLOAT));
  };
  const auto table =
      read_dataset<std::uint64_t>(scratch / "weights.h5", "/checksums", H5T_NATIVE_UINT64);
  REQUIRE(table.size() == 2);
  CHECK(table[0] - table[1] == checksum_of("a") - checksum_of("b"));  // the catalog's share cancels
}

TEST_CASE("a file of version 1 loads for good") {
  Rig rig(disguised(version_1_problem()));
  const Kokkos::View<std::int32_t*, Kokkos::HostSpace> order("order", 3);
  const LoadResult result =
      load(rig.optimizer, FUSESTEP_LOCATED(FUSESTEP_KEPT_FILES) + "/version_1.h5",
           {.views = {{"order", order}}});
  CHECK(result.values ==
        std::map<std::string, Value>{{"epoch", 3}, {"loss", 0.25}, {"run", "first"}});
  CHECK(order(2) == 7);
  CHECK(near(rig.weights("fc/w"), {0.875, 1.875, 2.875, 3.875, 4.875, 5.875}));
  CHECK(same_bits(rig.state("b", State::master), {1 - 0x1p-12, 2 - 0x1p-12}));

  rig.step({{"fc/w", Values(6, 1)}, {"b", {1, 1}}});
  CHECK(rig.optimizer.report().steps == 2);
  CHECK(near(rig.first_moment("fc/w"), Values(6, 0.19)));
  CHECK(near(rig.weights("fc/w"), {0.75, 1.75, 2.75, 3.75, 4.75, 5.75}));
  CHECK(same_bits(rig.state("b", State::master), {1 - 0x1p-11, 2 - 0x1p-11}));
}

// The file holds the first three calls below. A setting that is renamed would keep its default.
TEST_CASE("every setting of every rule in a file of version 1 takes effect for good") {
  Random random(1);
  const std::vector<std::pair<Rule, Rule>> saved_and_plain{
      {Adam{0.02, 0.8, 0.7, 1e-2, 0.2, false, false, true}, Adam{.amsgrad = true}},
      {Lion{0.03, 0.5, 0.6, 0.3}, Lion{}},
      {Lamb{0.05, 0.7, 0.9, 1e-2, 0.5, false, false}, Lamb{}},
      {Sgd{0.05, 0.9, 0.2, 0.1, true}, Sgd{}},
      {Muon{0.02, 0.1, 0.8, false, 1.875, -1.25, 0.375, 0.5, 3, RateAdjustment::none}, Muon{}}};
  Problem problem{{}, busy_options()};
  problem.options.accumulation = {.calls = 2, .mean = true, .in_gradient_type = true};
  problem.options.loss_scaling = LossScaling{4, true, 3, 0.25, 2, 2, 3.5};
  Problem plain{{}, {.loss_scaling = LossScaling{}, .accumulation = {.in_gradient_type = true}}};
  for (const auto& [rule, default_rule] : saved_and_plain) {
    const bool is_coded = rule.name() == Lion::rule_name;
    GroupSpec group = random_matrices(random, std::string(rule.name()), rule, all_precisions()[6],
                                      {is_coded ? Shape{64, 64} : Shape{4, 2}});
    group.options.moments = is_coded ? Moments::int8 : Moments::full;
    plain.groups.push_back(group);
    plain.groups.back().rule = default_rule;
    group.options.schedule = {Decay::polynomial, 1, 5, 0.25, 2};
    group.options.lower_bound = -0.75;
    group.options.upper_bound = 0.5;
    problem.groups.push_back(group);
  }
  std::vector<Gradients> calls(14);
  for (Gradients& gradients : calls) gradients = random_gradients(random, problem);
  if (FUSESTEP_HAS_KOKKOS_KERNELS == 0) SKIP("needs Muon");

  Twin first(problem);
  for (int call = 0; call < 3; ++call) REQUIRE(first.step_both(calls[call]));
  Twin resumed(plain);
  const std::string path = FUSESTEP_LOCATED(FUSESTEP_KEPT_FILES) + "/version_1_rules.h5";
  CHECK(load(resumed.optimizer, path, files_settings).encoded_again.empty());
  CHECK(resumed.optimizer.rule("muon").as<Muon>().products == Products::full);
  resumed.succeed(first);
  REQUIRE(resumed.compare());
  for (int call = 3; call < 14; ++call) {
    REQUIRE(resumed.step_both(calls[call], {.overflow = call == 7 || call == 9}));
  }
}

TEST_CASE_METHOD(Saved, "a file that is not a whole checkpoint is refused, with the cause") {
  const Readout before = lasting_state(target);
  const std::string good = read_file(path);
  const std::string bad = scratch / "bad.h5";
  const auto check = [&](const Names& words) {
    CHECK(refused([&] { load(target.optimizer, bad, files_settings); }, words));
    CHECK(same_bits(lasting_state(target), before));
    std::filesystem::remove(bad);
  };
  const auto edited = [&](const std::function<void(hid_t)>& edit, const Names& words) {
    write_file(bad, good);
    edit(*own(H5Fopen(bad.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)));
    check(words);
  };

  check({bad, "No such file"});
  REQUIRE(mkfifo(bad.c_str(), 0600) == 0);
  check({"not a regular file"});
  write_file(bad, "some text");
  check({"HDF5 file", "signature"});
  write_file(bad, good.substr(0, good.size() - 1));
  check({"truncated"});
  own(H5Fcreate(bad.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT));
  check({"not a FuseStep checkpoint"});

  edited([](hid_t file) { set_attribute(file, "/", "version", 4); }, {"version 4", "newer"});
  edited([](hid_t file) { set_attribute(file, "/optimizers/optimizer/groups/adam", "lr", 2); },
         {"checksum", "settings"});
  edited([](hid_t file) { H5Ldelete(file, moment_path, H5P_DEFAULT); }, {"checksum", "names"});
  edited(
      [](hid_t file) {
        const Values zeros(60);
        H5Dwrite(*own(H5Dopen2(file, moment_path, H5P_DEFAULT)), H5T_NATIVE_DOUBLE, H5S_ALL,
                 H5S_ALL, H5P_DEFAULT, zeros.data());
      },
      {"checksum", moment_path});

  // These edits point the dataset at the good file beside it. Its values would pass the checksum,
  // so the load must refuse the indirection itself.
  edited(
      [&](hid_t file) {
        H5Ldelete(file, moment_path, H5P_DEFAULT);
        H5Lcreate_external(path.c_str(), moment_path, file, moment_path, H5P_DEFAULT, H5P_DEFAULT);
      },
      {"external link", moment_path});
  edited(
      [&](hid_t file) {
        replace_moment(file, {6, 10}, [&](hid_t creation) {
          const Handle space = make_space({6, 10});
          H5Pset_virtual(creation, *space, path.c_str(), moment_path, *space);
        });
      },
      {"virtual", moment_path});
  edited(
      [&](hid_t file) {
        const auto offset =
            static_cast<off_t>(H5Dget_offset(*own(H5Dopen2(file, moment_path, H5P_DEFAULT))));
        replace_moment(file, {6, 10}, [&](hid_t creation) {
          H5Pset_external(creation, path.c_str(), offset, 240);
        });
      },
      {"external storage", moment_path});

  const Shape huge{1 << 25, 1 << 25};
  const std::array<hsize_t, 2> chunk{16, 16};
  edited([&](hid_t file) { replace_moment(file, huge, [](hid_t) {}); }, {"larger", moment_path});
  edited(
      [&](hid_t file) {
        replace_moment(file, huge,
                       [&](hid_t creation) { H5Pset_chunk(creation, 2, chunk.data()); });
      },
      {"larger", moment_path});
}

TEST_CASE("each of 1,000 corruptions is refused or loads the right values") {
  check_corruptions(1000);
}

TEST_CASE("the same for 20,000 corruptions", "[.all_corruptions]") { check_corruptions(20'000); }

TEST_CASE_METHOD(Saved, "links that a user adds are not followed, wherever they lead") {
  {
    const Handle file = own(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT));
    H5Lcreate_hard(*file, "/", *file, "/optimizers/loop", H5P_DEFAULT, H5P_DEFAULT);
    H5Lcreate_external("absent.h5", "/", *file, "/optimizers/other", H5P_DEFAULT, H5P_DEFAULT);
  }
  load(target.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "after a failed second pass, step and save refuse until a load succeeds") {
  const std::string good = read_file(path);
  {
    const TunedFiles tuned(
        {.after_verifying = [&] { write_file(path, std::string(good.size(), 'x')); }});
    CHECK(refused([&] { load(target.optimizer, path, files_settings); },
                  {path, "until a load succeeds"}));
  }
  write_file(path, good);
  CHECK(refused([&] { target.optimizer.step(); }, {"load"}));
  CHECK(refused([&] { save(target.optimizer, path); }, {"load"}));
  CHECK(refused([&] { load(target.optimizer, path, {.restore = Restore::weights}); },
                {"less than everything"}));
  load(target.optimizer, path, files_settings);
  for (Rig* rig : {&source, &target}) train(*rig, problem, 7, 9);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "a file that is replaced after it was verified is still the one read") {
  Rig other(problem);
  const TunedFiles tuned({.after_verifying = [&] { save(other.optimizer, path); }});
  load(target.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "a file loads after h5repack, and h5dump reads it") {
  if (run("h5repack --version").status != 0) SKIP("HDF5's tools are not installed");
  const std::map<std::string, Value> values{{"long", std::string(70'000, 'x')}, {"empty", ""}};
  save(source.optimizer, path, {.values = values});
  const std::string options =
      GENERATE("", "-m 1 -f SHUF -f GZIP=6", "-L -m 1 -f FLET", "-m 1 -l COMPA",
               "-m 1 -l /optimizers/optimizer/tensors/weight/adam.0:CHUNK=4x3");
  CAPTURE(options);
  const Run repack = run("h5repack " + options + ' ' + path + ' ' + scratch / "packed.h5");
  REQUIRE(repack.status == 0);
  CHECK(load(target.optimizer, scratch / "packed.h5", files_settings).values == values);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
  if (!options.empty()) return;
  const Run dump = run("h5dump " + path);
  CHECK(dump.status == 0);
  CHECK(mentions(dump.output, {"DATASET \"adam.0\"", "( 6, 10 )", "ATTRIBUTE \"beta1\""}));
}

TEST_CASE("fusestep-inspect prints, verifies and sets its exit status") {
  const Scratch scratch;
  const std::string path = scratch / "run.h5";
  const auto inspect = [&](const std::string& options) {
    return run(FUSESTEP_LOCATED(FUSESTEP_INSPECT) + ' ' + options + ' ' + path);
  };
  Rig rig(
      one_group(Adam{.lr = 0.125}, {{"a\"b", {3, 4}, Type::fp16}, {"c", {-5, 12}, Type::bf16}}));
  rig.optimizer.set_steps(41);
  save(rig.optimizer, path, {.values = {{"note", "é\n\xFF"}}});

  const Run text = inspect("");
  CHECK(text.status == 0);
  CHECK(mentions(text.output, {"steps=41", "lr=0.125", "|weight|", "bfloat16 [2]", " 5 ", " 13 "}));
  const Run json = inspect("--json");
  CHECK(json.status == 0);
  CHECK(mentions(json.output, {R"("version": 3)", R"("steps": 41)", R"("a\"b": {)", R"("norm": 13)",
                               R"("upper_bound": "inf")"}));
  CHECK(nlohmann::json::parse(json.output)["entries"]["note"] == "é\n\uFFFD");
  CHECK(inspect("--verify").status == 0);
  CHECK(inspect("--wrong").status == 2);

  std::string bytes = read_file(path);
  bytes.at(bytes.find(std::string("\x00\x42\x00\x44", 4))) = 1;  // 3 and 4 in fp16
  write_file(path, bytes);
  const Run verdict = inspect("--verify --json");
  CHECK(verdict.status == 1);
  CHECK(mentions(verdict.output, {R"("valid": false)", "checksum"}));

  set_attribute(*own(H5Fopen(path.c_str(), H5F_ACC_RDWR, H5P_DEFAULT)), "/", "version", 4);
  const Run newer = inspect("--verify --json");
  CHECK(newer.status == 3);
  CHECK(mentions(newer.output, {R"("valid": null)", "newer"}));
}

}  // namespace fusestep::test
