// SPDX-License-Identifier: Apache-2.0
#include "state/address_map.hpp"
#include "state/view_checks.hpp"
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <set>

namespace fusestep::test {
namespace {

using enum Spacing;

/// Rows shorter and longer than a strip, and blocks that start inside a row.
Problem every_field(Random& random, const Options& options) {
  Problem problem = every_precision(random, {3 * 5 * 7, 2 * 1100, 1}, options);
  for (GroupSpec& group : problem.groups) {
    group.tensors[0].shape = {3, 5, 7};
    group.tensors[1].shape = {2, 1100};
    if (random.chance(0.5)) group.keep_average({.decay = 0.5});
    group.options.master_follows_weight = group.tensors[0].fp32_gradient;
  }
  for (const Precision& precision : all_precisions()) {
    problem.groups.push_back(random_matrices(random, std::string("lamb ") + precision.name,
                                             Lamb{.lr = 0.1, .norm_of_master = false}, precision,
                                             {{9, 11}}));
  }
  for (GroupSpec& group : every_coded_kind(random).groups) {
    if (group.tensors[0].weights.size() == 4096) group.tensors[0].shape = {4, 32, 32};
    problem.groups.push_back(group);
  }
#if FUSESTEP_HAS_KOKKOS_KERNELS
  problem.groups.push_back(
      random_matrices(random, "muon", Muon{.lr = 0.1}, all_precisions()[0], {{6, 5}}));
#endif
  return problem;
}

TEST_CASE("Strided Views give the bits of dense ones, and their gaps are left alone", "[state]") {
  const auto [weights, gradients, team, calls] =
      GENERATE(table<Spacing, Spacing, int, int>({{ghost_cells, ghost_cells, 0, 1},
                                                  {ghost_cells, transposed, 1, 1},
                                                  {one_component, dense, 0, 2},
                                                  {dense, one_component, 1, 2},
                                                  {reversed, ghost_cells, 0, 1}}));
  CAPTURE(weights, gradients, team, calls);
  const Tuned tuned({.chunk_size = 1056, .gpu_walk_team = team, .memory_is_remote = calls == 2});
  Random random(1);
  const Problem problem = every_field(random, {.clip_norm = 1, .accumulation = {.calls = calls}});
  Rig plain(problem);
  Rig strided(spaced(problem, weights, gradients));
  for (int call = 0; call < 2; ++call) {
    const Gradients given = random_gradients(random, problem, 1, 0.1);
    for (Rig* rig : {&plain, &strided}) rig->step(given, {.tensor_norms = call == 1});
  }
  CHECK(same_bits(strided.readout_with_report(), plain.readout_with_report()));

  for (int swap = 0; swap < 2; ++swap) {
    for (Rig* rig : {&plain, &strided}) rig->optimizer.swap_averages();
    for (const auto& [name, tensor] : plain.tensors) {
      CHECK(same_bits(strided.weights(name), plain.weights(name)));
    }
  }
  strided.optimizer.zero_grad();
  for (const auto& [name, tensor] : strided.tensors) {
    const Values masters = random.values(tensor.weight.size());
    for (Rig* rig : {&plain, &strided}) rig->write_state(name, State::master, masters);
    CHECK(tensor.gradient.read() == Values(masters.size()));
  }
  CHECK(same_bits(strided.readout(), plain.readout()));
  CHECK(strided.guards_intact());
}

TEST_CASE("Transposed arrays of many chunks give the bits of dense ones, and are zeroed whole",
          "[state]") {
  const Shape shape = GENERATE(Shape{70, 300}, Shape{35, 6, 50});
  const int threads = has_threads ? GENERATE(1, 3) : 1;
  const Tuned tuned({.chunk_size = 1056});
  Random random(5);
  Problem problem{.options = {.clip_norm = 1}};
  for (const Precision& precision : all_precisions()) {
    problem.groups.push_back(
        random_matrices(random, precision.name, Adam{.lr = 0.1}, precision, {shape}));
    problem.groups.back().keep_average({.decay = 0.5});
  }
  Rig plain(problem);
  Rig crossed(spaced(problem, dense, transposed), with_threads(threads));
  for (const bool moves_weights : {false, true}) {
    for (auto& [name, tensor] : crossed.tensors) {
      if (!moves_weights) break;
      tensor.weight = Array(tensor.weight.type(), tensor.weight.read(), 0, shape, transposed);
      crossed.optimizer.rebind(name, tensor.weight.view(), tensor.gradient.view());
    }
    const Gradients given = random_gradients(random, problem);
    for (Rig* rig : {&plain, &crossed})
      rig->step(given, {.tensor_norms = moves_weights, .zero_grad = true});
    CHECK(same_bits(crossed.readout_with_report(), plain.readout_with_report()));
    for (const auto& [name, tensor] : crossed.tensors)
      CHECK((tensor.gradient.read() == Values(tensor.gradient.size())));
  }
  CHECK(crossed.guards_intact());
}

TEST_CASE("In a GPU's walk, a strided tensor leaves the others to the kernel for dense ones",
          "[state]") {
  if (!has_gpu_walk) SKIP("this build has no GPU's walk");
  int updates = 0;
  const Tuned tuned(observed({.gpu_walk_team = 1}, [&](std::string_view label, auto, auto) {
    return label != "FuseStep::Optimizer::update" || ++updates == 1;
  }));
  Random random(6);
  Problem problem{
      {random_matrices(random, "w", Adam{.lr = 0.1}, all_precisions()[0], {{5, 6}, {5, 6}})}};
  problem.groups[0].tensors[1].spacing = ghost_cells;
  Rig rig(problem);
  const Values dense_before = rig.weights("w.0");
  const Values strided_before = rig.weights("w.1");
  rig.step(random_gradients(random, problem));
  CHECK(updates == 2);
  CHECK(rig.weights("w.0") != dense_before);
  CHECK(rig.weights("w.1") == strided_before);  // its kernel was held back
}

TEST_CASE("A thin block keeps the order of its field's axes", "[state]") {
  using Order = std::array<int, 3>;
  const auto order_of = [](const AnyView& view) {
    const auto order = detail::layout_of(view.impl_record(), "the block").order;
    return Order{order[0], order[1], order[2]};
  };
  for (const auto& [i, j, k] : {Order{4, 1, 1}, Order{1, 4, 1}, Order{1, 1, 4}}) {
    CHECK(order_of(Kokkos::View<float***, Kokkos::LayoutLeft>("", i, j, k)) == Order{2, 1, 0});
    CHECK(order_of(Kokkos::View<float***, Kokkos::LayoutRight>("", i, j, k)) == Order{0, 1, 2});
  }
}

TEST_CASE("A tensor can be bound to Views with other strides, and keeps its state", "[state]") {
  const Shape shape{3, 4};
  Random random(2);
  const Problem problem{
      {random_matrices(random, "w", Adam{.lr = 0.1}, all_precisions()[0], {shape})}};
  Rig plain(problem);
  Rig moved(problem);
  for (const Spacing spacing : {transposed, ghost_cells, dense}) {
    Model::Tensor& tensor = moved.tensors.at("w.0");
    tensor.weight = Array(tensor.weight.type(), tensor.weight.read(), 0, shape, spacing);
    tensor.gradient = Array(tensor.weight.type(), Values(12), 0, shape, reversed);
    moved.optimizer.rebind("w.0", tensor.weight.view(), tensor.gradient.view());
    const Gradients gradients = random_gradients(random, problem);
    for (Rig* rig : {&plain, &moved}) rig->step(gradients);
    CHECK(same_bits(moved.readout(), plain.readout()));
  }

  const Array moment(state_type(problem.groups[0].tensors[0].type), Values(12), 0, shape,
                     ghost_cells);
  moved.optimizer.read_state("w.0", State::second_moment, moment.view());
  moved.optimizer.write_state("w.0", State::first_moment, moment.view());
  CHECK(moment.guards_intact());
  CHECK(same_bits(moved.first_moment("w.0"), plain.state("w.0", State::second_moment)));
}

TEST_CASE("Views may interleave, but not share an element", "[state]") {
  const Kokkos::View<float** [3], Kokkos::LayoutRight> field("field", 4, 5);
  const auto component = [&](int k) { return Kokkos::subview(field, Kokkos::ALL, Kokkos::ALL, k); };
  Kokkos::deep_copy(component(2), 1);
  Group group("field", Sgd{.lr = 1});
  group.add("x", component(0), component(2)).add("y", component(1), component(2));
  Optimizer optimizer(Kokkos::DefaultExecutionSpace(), {group});
  optimizer.step();
  Values expected;
  for (int cell = 0; cell < 20; ++cell) expected.insert(expected.end(), {-1, -1, 1});
  CHECK(Array(field).read() == expected);

  const auto one_cell = Kokkos::subview(field, 3, 4, std::pair(1, 3));
  CHECK(refused([&] { optimizer.add_group(Group("more", Sgd{}).add("cell", one_cell, {})); },
                {"\"cell\"", "overlaps", "\"y\""}));
  CHECK(refused([&] { optimizer.add_group(Group("more", Sgd{}).add("z", component(2), {})); },
                {"gradient", "overlaps", "\"z\""}));
  CHECK(refused([&] { optimizer.rebind("x", {}, component(1)); }, {"gradient", "\"x\"", "\"y\""}));
  CHECK(refused([&] { optimizer.rebind("x", component(1), {}); }, {"weight", "\"x\"", "\"y\""}));
  CHECK_NOTHROW(optimizer.rebind({{"x", component(1), {}}, {"y", component(0), {}}}));
}

/// A random array, and the bytes of each of its elements.
struct Listed {
  detail::Strides strides;
  std::int64_t element_bytes;
  std::vector<std::int64_t> starts;

  explicit Listed(Random& random)
      : element_bytes(std::int64_t{2} << random.below(3)),
        starts{1024 + element_bytes * static_cast<std::int64_t>(random.below(12))} {
    for (std::size_t axes = 1 + random.below(3); axes > 0; --axes) {
      const auto extent = static_cast<std::int64_t>(1 + random.below(4));
      const auto stride = static_cast<std::int64_t>(random.below(17)) - 4;
      strides.append(extent, stride);
      const std::size_t before = starts.size();
      for (std::size_t i = 0; i < before * (extent - 1); ++i) {
        starts.push_back(starts[i] + stride * element_bytes);
      }
    }
  }

  [[nodiscard]] detail::Footprint footprint() const {
    return {reinterpret_cast<const void*>(starts[0]), element_bytes, std::ssize(starts),
            strides.is_dense() ? nullptr : &strides};
  }
};

TEST_CASE("Shared and repeated elements are found exactly as a list of all would show", "[state]") {
  Random random(3);
  int apart = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Listed a(random);
    const Listed b(random);
    const bool share = std::ranges::any_of(a.starts, [&](std::int64_t x) {
      return std::ranges::any_of(b.starts, [&](std::int64_t y) {
        return x < y + b.element_bytes && y < x + a.element_bytes;
      });
    });
    detail::AddressMap map;
    map.insert(a.footprint(), 7);
    REQUIRE(map.overlap(b.footprint()).has_value() == share);
    REQUIRE(detail::repeats_elements(a.strides) ==
            (std::set(a.starts.begin(), a.starts.end()).size() < a.starts.size()));
    apart += share ? 0 : 1;
  }
  CHECK((apart > 500 && apart < 2500));
}

TEST_CASE("A map of many arrays finds a shared element whenever a search of all would", "[state]") {
  Random random(7);
  int apart = 0;
  for (int trial = 0; trial < 150; ++trial) {
    std::vector<Listed> arrays;
    arrays.reserve(30);
    detail::AddressMap map;
    std::set<std::int32_t> present;
    for (std::int32_t index = 0; index < 30; ++index) {
      Listed& array = arrays.emplace_back(random);
      const auto shift = static_cast<std::int64_t>(8 * random.below(200));
      for (std::int64_t& start : array.starts) start += shift;
      const auto shares = [&](std::int32_t other) {
        return share_memory(array.footprint(), arrays[other].footprint());
      };
      const auto found = map.overlap(array.footprint());
      REQUIRE((found ? present.contains(*found) && shares(*found)
                     : std::ranges::none_of(present, shares)));
      apart += found ? 0 : 1;
      map.insert(array.footprint(), index);
      present.insert(index);
      if (const auto gone = static_cast<std::int32_t>(random.below(60)); present.erase(gone) > 0)
        map.erase(arrays[gone].footprint(), gone);
    }
  }
  CHECK((apart > 1000 && apart < 4000));
}

TEST_CASE("Elements are found exactly, however far into an array they lie", "[state]") {
  Random random(4);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto extent = static_cast<std::int64_t>(2 + random.below(100'000));
    const auto row = static_cast<std::int64_t>(random.below(std::size_t{1} << 30U));
    detail::Strides strides;
    strides.append(extent, 1);
    strides.append(std::int64_t{1} << 31U, extent + 3);
    REQUIRE(strides.offset_of(row * extent) == row * (extent + 3));
    REQUIRE(strides.offset_of(row * extent + extent - 1) == row * (extent + 3) + extent - 1);
  }
}

}  // namespace
}  // namespace fusestep::test
