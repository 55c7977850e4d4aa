// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/fixtures.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <fusestep/config.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

Problem one_bf16_tensor(Master master, const Values& weights) {
  Problem problem = one_group(Adam{.lr = 0.1}, {{"w", weights, Type::bf16}});
  problem.groups[0].options.master = master;
  return problem;
}

Names names_of(const std::vector<LoadResult::Tensor>& tensors) {
  Names names;
  for (const auto& tensor : tensors) names.push_back(tensor.optimizer + ':' + tensor.name);
  return names;
}

template <class From, class To>
void check_layouts(const std::string& path) {
  const auto make = [](const auto& weights) {
    return Optimizer(Kokkos::DefaultExecutionSpace(), {Group("all", Adam{}).add("w", weights, {})});
  };
  Optimizer source = make(Cube<From>::filled(0));
  source.write_state("w", State::first_moment, Cube<From>::filled(0.5));
  save(source, path, {.views = {{"field", Cube<From>::filled(0.25)}}});

  const auto weights = Cube<To>::filled(-1);
  const auto field = Cube<To>::filled(-1);
  const auto moment = Cube<To>::filled(-1);
  Optimizer target = make(weights);
  load(target, path, {.views = {{"field", field}}});
  target.read_state("w", State::first_moment, moment);
  CHECK(Cube<To>::holds(weights, 0));
  CHECK(Cube<To>::holds(moment, 0.5));
  CHECK(Cube<To>::holds(field, 0.25));
}

}  // namespace

TEST_CASE("a resumed run equals an unbroken one to the bit, for every rule and precision") {
  // At step 0, inside a window, just after a skip, and with an overflow waiting in the window.
  const int saved_after = GENERATE(0, 2, 6, 5);
  constexpr int overflow = 4;
  CAPTURE(saved_after);
  Random random(1);
  Problem problem = every_kind(random, {19}, busy_options());
  problem.options.accumulation.in_gradient_type = saved_after == 2;
  const TunedFiles tuned({.direct = saved_after != 2});
  const Scratch scratch;

  Rig unbroken(problem);
  train(unbroken, problem, 0, saved_after, 0, overflow);
  save(unbroken.optimizer, scratch / "run.h5");
  Rig resumed(disguised(problem), with_threads(2));
  load(resumed.optimizer, scratch / "run.h5", files_settings);

  for (Rig* rig : {&unbroken, &resumed}) train(*rig, problem, saved_after, 13, 0, overflow);
  CHECK(resumed.optimizer.report().steps == 3);
  CHECK(resumed.optimizer.report().skips == 1);
  CHECK(same_bits(lasting_state(resumed), lasting_state(unbroken)));
}

TEST_CASE("narrow moments and Muon resume to the bit") {
  Random random(2);
  Problem problem = with_moments(every_coded_kind(random, busy_options()),
                                 GENERATE(Moments::int8, Moments::bfloat16));
#if FUSESTEP_HAS_KOKKOS_KERNELS
  problem.groups.push_back(
      random_matrices(random, "muon", Muon{.lr = 0.02}, all_precisions()[8], {{6, 4}, {3, 5}}));
  problem.groups.push_back(random_matrices(random, "scheduled",
                                           Muon{.lr = 0.02, .ns_schedule = {{4, -6, 2.5}}},
                                           all_precisions()[0], {{6, 4}}));
#endif
  const TunedFiles tuned({.domain = GENERATE(4013, 1 << 20)});  // the first cuts groups of codes
  const Scratch scratch;
  Rig unbroken(problem);
  train(unbroken, problem, 0, 4);
  save(unbroken.optimizer, scratch / "run.h5");
  Rig resumed(disguised(problem));
  CHECK(load(resumed.optimizer, scratch / "run.h5", files_settings).encoded_again.empty());
  for (Rig* rig : {&unbroken, &resumed}) train(*rig, problem, 4, 6);
  CHECK(same_bits(lasting_state(resumed), lasting_state(unbroken)));
}

TEST_CASE("8-bit moments load into fp32 and back, and across layouts are encoded again") {
  using Left = Cube<Kokkos::LayoutLeft>;
  using Right = Cube<Kokkos::LayoutRight>;
  constexpr int rows = 210;
  const Scratch scratch;
  const auto make = [](const auto& weights, Moments moments) {
    return Optimizer(Kokkos::DefaultExecutionSpace(),
                     {Group("all", Adam{}, {.moments = moments}).add("w", weights, {})});
  };
  const auto moment_of = [](const Optimizer& optimizer) {
    const auto copy = Right::filled(0, 0, rows);
    optimizer.read_state("w", State::first_moment, copy);
    return Array(copy).read();
  };
  const auto pass = [&](Optimizer& from, Optimizer& to) {
    save(from, scratch / "run.h5");
    return names_of(load(to, scratch / "run.h5").encoded_again);
  };
  Optimizer coded = make(Right::filled(0, 0, rows), Moments::int8);
  coded.write_state("w", State::first_moment, Right::filled(5000, 0, rows));
  const Values expected = moment_of(coded);
  CHECK(near(expected, Array(Right::filled(5000, 0, rows)).read(), 1.0 / 8));

  Optimizer full = make(Right::filled(0, 0, rows), Moments::full);
  CHECK(pass(coded, full).empty());
  CHECK(same_bits(moment_of(full), expected));

  Optimizer back = make(Right::filled(0, 0, rows), Moments::int8);
  CHECK(pass(full, back) == Names{"optimizer:w"});
  CHECK(same_bits(moment_of(back), expected));

  Optimizer halved = make(Left::filled(0, 0, rows), Moments::bfloat16);
  CHECK(pass(coded, halved).empty());
  CHECK(same_bits(moment_of(halved), expected));
  CHECK(pass(full, halved) == Names{"optimizer:w"});

  // These values span so few powers of two that any group of them keeps its bits.
  Optimizer turned = make(Left::filled(0, 0, rows), Moments::int8);
  CHECK(pass(coded, turned) == Names{"optimizer:w"});
  CHECK(same_bits(moment_of(turned), expected));
}

TEST_CASE_METHOD(Saved, "saving changes nothing in the run that goes on") {
  Rig never_saved(problem);
  train(never_saved, problem, 0, 12);
  train(source, problem, 7, 12);
  CHECK(same_bits(lasting_state(source), lasting_state(never_saved)));
}

TEST_CASE_METHOD(Saved, "a save waits for `apply`, and a load drops the window that was open") {
  load(target.optimizer, path, files_settings);
  train(target, problem, 20, 26);
  target.optimizer.measure({.last_in_window = true});
  CHECK(refused([&] { save(target.optimizer, scratch / "other.h5"); }, {"apply"}));
  target.optimizer.apply();
  train(target, problem, 26, 28);
  load(target.optimizer, path, files_settings);
  for (Rig* rig : {&source, &target}) train(*rig, problem, 7, 12);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
}

TEST_CASE_METHOD(Saved, "tensors and groups may be registered in another order") {
  Problem reversed = disguised(problem);
  std::ranges::reverse(reversed.groups);
  for (GroupSpec& group : reversed.groups) std::ranges::reverse(group.tensors);
  Rig other(reversed);
  load(other.optimizer, path, files_settings);
  CHECK(same_bits(lasting_state(other), lasting_state(source)));
}

TEST_CASE("masters and moments keep their bits, between masters and remainders too") {
  const Master from = GENERATE(Master::float32, Master::remainder);
  const Master to = GENERATE(Master::float32, Master::remainder);
  const Values fine{1 + 0x1p-20, 1 + 0x1p-8};  // the second is a tie between two bf16 numbers
  const Scratch scratch;
  Rig source(one_bf16_tensor(from, {0, 0}));
  source.write_state("w", State::master, fine);
  source.write_state("w", State::first_moment, fine);
  save(source.optimizer, scratch / "run.h5");

  Rig target(one_bf16_tensor(to, {5, 5}));
  load(target.optimizer, scratch / "run.h5", files_settings);
  CHECK(same_bits(target.state("w", State::master), fine));
  CHECK(same_bits(target.first_moment("w"), fine));
  CHECK(same_bits(target.weights("w"), {1, to == Master::remainder ? 1 + 0x1p-7 : 1}));
}

TEST_CASE("element (i, j, k) loads into element (i, j, k), whatever the layouts") {
  const TunedFiles tuned({.domain = GENERATE(9, 61, 4001), .direct = GENERATE(true, false)});
  const Scratch scratch;
  check_layouts<Kokkos::LayoutLeft, Kokkos::LayoutRight>(scratch / "left.h5");
  check_layouts<Kokkos::LayoutRight, Kokkos::LayoutLeft>(scratch / "right.h5");
  CHECK(read_file(scratch / "left.h5") == read_file(scratch / "right.h5"));
}

TEST_CASE_METHOD(Saved, "weights only: masters follow, and the rest stays") {
  Readout expected = lasting_state(target);
  for (const auto& [name, tensor] : source.tensors) {
    expected[name + " weights"] = expected[name + " master"] = source.weights(name);
  }
  load(target.optimizer, path, {.restore = Restore::weights});
  CHECK(same_bits(lasting_state(target), expected));
  CHECK(target.optimizer.rule("adam").as<Adam>().lr == 0.7);
}

TEST_CASE_METHOD(Saved, "state only: the weights stay, and keep the masters that fit them") {
  Readout expected = lasting_state(source);
  const bool same_weights = GENERATE(true, false);
  for (const auto& [name, tensor] : target.tensors) {
    if (same_weights) {
      tensor.weight.write(source.weights(name));
    } else {
      expected[name + " weights"] = expected[name + " master"] = target.weights(name);
    }
  }
  load(target.optimizer, path, {.restore = Restore::state, .keep_settings = false});
  CHECK(same_bits(lasting_state(target), expected));
}

TEST_CASE_METHOD(Saved, "the program's settings can be kept") {
  load(target.optimizer, path, {.keep_settings = true});
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
  CHECK(target.optimizer.rule("adam").as<Adam>().beta1 == 0.3);
  CHECK(target.optimizer.group_options("adam").upper_bound == 0.125);
  load(target.optimizer, path, files_settings);
  CHECK(target.optimizer.rule("adam").as<Adam>().beta1 == 0.9);
  CHECK(target.optimizer.group_options("adam").schedule.total_steps == 9);
}

TEST_CASE_METHOD(Saved, "kept settings keep a fixed loss scale, and refuse sums at another scale") {
  Problem other = disguised(problem);
  other.options.loss_scaling = LossScaling{.initial = 32, .dynamic = false};
  Rig fixed(other);
  other.options.loss_scaling.reset();
  Rig unscaled(other);
  for (Rig* rig : {&fixed, &unscaled}) {
    CHECK(refused([&] { load(rig->optimizer, path, {.keep_settings = true}); },
                  {"window", "loss scale 8"}));
  }
  CHECK(refused([&] { source.optimizer.set_loss_scale(2); }, {"window is open"}));
  source.optimizer.close_window();
  save(source.optimizer, path);
  load(fixed.optimizer, path, {.keep_settings = true});
  CHECK(fixed.optimizer.report().loss_scale == 32);

  CHECK(refused([&] { load(unscaled.optimizer, path); }, {"only the file has loss_scaling"}));
  load(unscaled.optimizer, path, {.keep_settings = true});
  save(unscaled.optimizer, path);
  CHECK(refused([&] { load(fixed.optimizer, path); }, {"only the program has loss_scaling"}));
}

TEST_CASE_METHOD(Saved, "entries past the limits are refused, and those at the limits load") {
  const auto saving = [&](const SaveOptions& options) {
    return [&] { save(source.optimizer, path, options); };
  };
  const std::string longest(4096, '/');
  SaveOptions entries{.values = {{longest, std::string(std::size_t{16} << 20U, 'x')}}};
  save({{longest, source.optimizer}}, path, entries);
  CHECK((load({{longest, target.optimizer}}, path, files_settings).values == entries.values));

  entries.values["more"] = "x";
  CHECK(refused(saving(entries), {"\"more\"", "16777216"}));
  CHECK(refused(saving({.values = {{longest + "/", 1}}}), {"4097", "4096"}));
  CHECK(refused([&] { save({{longest + "/", source.optimizer}}, path); }, {"4097", "4096"}));
  entries.values.clear();
  for (int k = 0; k <= 100'000; ++k) entries.values[std::to_string(k)] = k;
  CHECK(refused(saving(entries), {"100001 entries"}));
}

TEST_CASE_METHOD(Saved, "missing and extra tensors are refused, or accepted and listed") {
  Problem renamed = disguised(problem);
  renamed.groups[1].tensors[0].name = "new";
  Rig other(renamed);
  const Readout before = lasting_state(other);
  CHECK(refused([&] { load(other.optimizer, path, {.allow_extra = true}); },
                {"new", "allow_missing"}));
  CHECK(refused([&] { load(other.optimizer, path, {.allow_missing = true}); },
                {"lamb.0", "allow_extra"}));
  CHECK(same_bits(lasting_state(other), before));

  const LoadResult result = load(
      other.optimizer, path, {.keep_settings = false, .allow_missing = true, .allow_extra = true});
  CHECK(names_of(result.missing) == Names{"optimizer:new"});
  CHECK(names_of(result.extra) == Names{"optimizer:lamb.0"});
  CHECK(same_bits(other.weights("new"), before.at("new weights")));
  CHECK(other.optimizer.step_count("new") == 0);
  CHECK(same_bits(other.first_moment("adam.0"), source.first_moment("adam.0")));
}

TEST_CASE_METHOD(Saved, "a mismatch is named and changes nothing") {
  const auto check = [&](const std::function<void(Problem&)>& change, const Names& words) {
    Problem other = disguised(problem);
    change(other);
    Rig rig(other);
    const Readout before = lasting_state(rig);
    CHECK(refused([&] { load(rig.optimizer, path); }, words));
    CHECK(same_bits(lasting_state(rig), before));
  };
  check([](Problem& p) { p.groups[0].tensors[0].shape = {10, 6}; },
        {"adam.0", "[6, 10]", "[10, 6]"});
  check([](Problem& p) { p.groups[0].tensors[0].type = Type::fp64; },
        {"adam.0", "float32", "float64"});
  check([](Problem& p) { p.groups[1].rule = Adam{}; }, {"lamb.0", "lamb", "adam"});
  check([](Problem& p) { p.groups[0].rule = Adam{.amsgrad = true}; },
        {"adam.0", "max_second_moment"});
  check([](Problem& p) { p.groups[2].name = "other"; }, {"lion.0", "other", "keep_settings"});
  check([](Problem& p) { p.groups[2].tensors[0].options.use_weight_decay = false; },
        {"lion.0", "weight_decay"});
  CHECK(refused([&] { load({{"critic", target.optimizer}}, path); }, {"critic", "optimizer"}));
}

TEST_CASE_METHOD(Saved, "exported weights are the fp32 masters, and load into any precision") {
  export_weights(source.optimizer, scratch / "weights.h5");
  CHECK(refused([&] { load(target.optimizer, scratch / "weights.h5", files_settings); },
                {"restore must be weights"}));

  const Type type = GENERATE(Type::fp32, Type::fp64, Type::fp16);
  Problem other = disguised(problem);
  for (GroupSpec& group : other.groups) {
    group.options.master = Master::float32;
    for (TensorSpec& tensor : group.tensors) tensor.type = type;
  }
  Rig rig(other);
  load(rig.optimizer, scratch / "weights.h5", {.restore = Restore::weights});
  for (const auto& [name, tensor] : source.tensors) {
    const Values master = source.state(name, State::master);
    CHECK(same_bits(rig.state(name, State::master), master));
    CHECK(same_bits(rig.weights(name), round_to(type, master)));
  }
}

TEST_CASE_METHOD(Saved, "one file holds several optimizers, each under its name") {
  const Problem second = one_group(Lion{}, {{"adam.0", {1, 2}}});
  Rig critic(second);
  train(critic, second, 0, 3);
  save({{"actor", source.optimizer}, {"critic", critic.optimizer}}, path);

  Rig new_critic(disguised(second));
  load({{"critic", new_critic.optimizer}}, path, files_settings);
  load({{"actor", target.optimizer}}, path, files_settings);
  CHECK(same_bits(lasting_state(new_critic), lasting_state(critic)));
  CHECK(same_bits(lasting_state(target), lasting_state(source)));
  CHECK(refused([&] { save({{"a", source.optimizer}, {"a", critic.optimizer}}, path); },
                {"\"a\"", "twice"}));
}

TEST_CASE_METHOD(Saved, "the caller's numbers, strings and Views come back") {
  const std::map<std::string, Value> values{{"epoch", std::int64_t{1} << 62},
                                            {"best", -infinity},
                                            {"empty", ""},
                                            {"bytes", std::string("a\0b\0", 4)},
                                            {"long", std::string(100'000, 'x')}};
  const Kokkos::View<std::int64_t> position("position");
  const Kokkos::View<std::uint8_t*, Kokkos::HostSpace> generator("generator", 3);
  Kokkos::deep_copy(position, -5);
  generator(2) = 200;
  const std::map<std::string, AnyView> views{{"position", position}, {"generator", generator}};
  save(source.optimizer, path, {.values = values, .views = views});

  Kokkos::deep_copy(position, 0);
  generator(2) = 0;
  CHECK(load(target.optimizer, path, {.keep_settings = false, .views = views}).values == values);
  std::int64_t loaded = 0;
  Kokkos::deep_copy(loaded, position);
  CHECK(loaded == -5);
  CHECK(generator(2) == 200);

  const auto load_into = [&](const std::string& name, const AnyView& view) {
    return [&, name, view] {
      load(target.optimizer, path, {.keep_settings = false, .views = {{name, view}}});
    };
  };
  CHECK(refused(load_into("absent", position), {"absent"}));
  CHECK(refused(load_into("generator", position), {"generator", "uint8 [3]", "int64 []"}));
  CHECK(refused(load_into("position", Kokkos::View<const std::int64_t>(position)),
                {"position", "const"}));
  CHECK(
      refused([&] { save(source.optimizer, path, {.values = {{"position", 1}}, .views = views}); },
              {"position", "twice"}));
}

TEST_CASE("ScheduleFree's average starts from weights that are loaded alone") {
  const Scratch scratch;
  Rig rig(one_group(ScheduleFree{.lr = 0.125}, {{"w", {5, 5}}}));
  export_weights(rig.optimizer, scratch / "weights.h5");
  for (int step = 0; step < 3; ++step) rig.step({{"w", {1, 1}}});
  load(rig.optimizer, scratch / "weights.h5", {.restore = Restore::weights});
  rig.step({{"w", {0, 0}}});
  rig.optimizer.swap_averages();
  CHECK(rig.weights("w") == Values{5, 5});
}

TEST_CASE("any name round-trips") {
  const Names names{"a/b",
                    "a",
                    "a%2Fb",
                    ".",
                    "..",
                    "%",
                    "%2E",
                    "/",
                    " x ",
                    "重み ü",
                    "\n",
                    "\xFF",
                    std::string("a\0b", 3),
                    std::string(900, 'n')};
  Problem problem;
  std::map<std::string, Value> values{{"", 0}};
  for (const std::string& name : names) {
    problem.groups.push_back({name, Adam{}, {{name, {static_cast<double>(values.size())}}}});
    values[name] = name;
  }
  const Scratch scratch;
  Rig source(problem);
  train(source, problem, 0, 2);
  save({{"a/.", source.optimizer}}, scratch / "é %.h5", {.values = values});

  Rig target(disguised(problem));
  CHECK(load({{"a/.", target.optimizer}}, scratch / "é %.h5", files_settings).values == values);
  CHECK(same_bits(lasting_state(target), lasting_state(source)));

  Rig stranger(one_group(Adam{}, {}));
  const LoadResult result = load({{"a/.", stranger.optimizer}}, scratch / "é %.h5",
                                 {.keep_settings = false, .allow_extra = true});
  Names extra;
  for (const auto& tensor : result.extra) extra.push_back(tensor.name);
  CHECK(std::ranges::is_permutation(extra, names));
}

}  // namespace fusestep::test
