// SPDX-License-Identifier: Apache-2.0
#include "exchange/data_parallel.hpp"
#include "support/tools.hpp"
#include "support/tuned.hpp"

#include <fusestep/flat_storage.hpp>

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace fusestep::test {
namespace {

using Device = Kokkos::DefaultExecutionSpace;

template <class Weight, class Gradient = Weight>
Model::Tensor tensor_in(const FlatStorage& storage, const std::string& name) {
  return {Array(storage.weight<Kokkos::View<Weight*>>(name)),
          Array(storage.gradient<Kokkos::View<Gradient*>>(name))};
}

/// Tensors of three kinds, in a FlatStorage.
struct Stored {
  explicit Stored(std::int64_t alignment) : storage(Device(), layout(), alignment) {
    for (const GroupSpec& spec : problem.groups) {
      Group& group = model.groups.emplace_back(spec.name, spec.rule);
      for (const TensorSpec& tensor : spec.tensors) {
        const auto find = tensor.type == Type::fp64 ? tensor_in<double>
                          : tensor.fp32_gradient    ? tensor_in<Float16, float>
                                                    : tensor_in<BFloat16>;
        Model::Tensor found = find(storage, tensor.name);
        found.states = states_of(spec.rule);
        found.weight.write(tensor.weights);
        group.add(tensor.name, found.weight.view(), found.gradient.view());
        model.tensors.emplace(tensor.name, found);
      }
    }
  }

  [[nodiscard]] FlatLayout layout() const {
    FlatLayout all;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const Shape shape{static_cast<std::int64_t>(sizes[i])};
      all.add<double>("wide." + std::to_string(i), shape)
          .add<BFloat16>("narrow." + std::to_string(i), shape)
          .add<Float16, float>("mixed." + std::to_string(i), shape);
    }
    return all;
  }

  Random random{1};
  std::vector<std::size_t> sizes{5, 0, 43};
  Problem problem{{random_group(random, "wide", all_rules()[4], {"", Type::fp64}, sizes),
                   random_group(random, "narrow", all_rules()[0], {"", Type::bf16}, sizes),
                   random_group(random, "mixed", all_rules()[3], {"", Type::fp16, true}, sizes)},
                  {.clip_norm = 1}};
  FlatStorage storage;
  Model model{Problem{}};
};

TEST_CASE("Flat storage hands out zeroed Views of the declared shape", "[exchange]") {
  const FlatStorage storage(Device(), FlatLayout().add<BFloat16, float>("matrix", {2, 3}));
  const auto weight = storage.weight<Kokkos::View<BFloat16**, Kokkos::LayoutLeft>>("matrix");
  const auto gradient = storage.gradient<Kokkos::View<float**, Kokkos::LayoutLeft>>("matrix");
  CHECK(Array(weight).shape() == Shape{2, 3});
  CHECK(Array(weight).read() == Values(6));
  CHECK(Array(gradient).read() == Values(6));

  CHECK(refused([&] { (void)storage.weight<Kokkos::View<float*>>("nobody"); }, {"nobody"}));
  CHECK(refused([&] { (void)storage.weight<Kokkos::View<BFloat16*>>("matrix"); }, {"matrix"}));
  CHECK(refused([&] { (void)storage.weight<Kokkos::View<float**, Kokkos::LayoutLeft>>("matrix"); },
                {"matrix"}));
}

TEST_CASE("Bad layouts of flat storage are refused", "[exchange]") {
  const auto one = [](const Shape& shape) { return FlatLayout().add<float>("culprit", shape); };
  CHECK(refused([&] { FlatStorage(Device(), one({1}), 24); }, {"alignment"}));
  CHECK(refused([&] { FlatStorage(Device(), one({1}), 0); }, {"alignment"}));
  CHECK(refused([&] { FlatStorage(Device(), one({-1})); }, {"culprit"}));
  CHECK(refused([&] { FlatStorage(Device(), one({1}).add<double>("culprit", {1})); }, {"culprit"}));
}

TEST_CASE("Flat storage of any alignment gives the bits of separate Views", "[exchange]") {
  const Tuned tuned({.block = 4, .bucket = 12});
  const std::vector<Sharding> layouts = all_layouts(Reduction::sum);
  for (std::size_t index = 0; index < layouts.size(); ++index) {
    const std::int64_t alignment = Shape{128, 1, 16, 4096}[index % 4];
    Sharding sharding = layouts[index];
    CAPTURE(describe(sharding), alignment);
    Stored stored(alignment);
    CHECK(std::ranges::all_of(stored.model.tensors, [&](const auto& entry) {
      const auto address = [](const Array& array) {
        return reinterpret_cast<std::intptr_t>(array.view().impl_record().data);
      };
      return (address(entry.second.weight) | address(entry.second.gradient)) % alignment == 0;
    }));

    Rig separate(stored.problem, sharding);
    sharding.storage = stored.storage;
    Rig flat(stored.model, stored.problem.options, sharding);
    for (const double absence : {0.0, 0.3}) {
      Gradients gradients =
          random_rank_gradients(stored.random, stored.problem, 64, absence)[world_rank()];
      // Padding moves the shards, and so the order of a sum over ranks. Integers add up exactly.
      for (auto& [name, values] : gradients) {
        for (double& value : values) value = std::round(value);
      }
      separate.step(gradients);
      flat.step(gradients);
      CHECK(flat.gradients_are(gradients));
    }
    CHECK(same_bits(flat.snapshot_with_report(), separate.snapshot_with_report()));
  }
}

#if FUSESTEP_HAS_KOKKOS_KERNELS
TEST_CASE("Muon's matrices in flat storage follow the reference", "[exchange]") {
  using Matrix = Kokkos::View<double**, Kokkos::LayoutRight>;
  Random random(2);
  const Problem problem{
      {random_matrices(random, "m", Muon{.lr = 0.1}, {"", Type::fp64}, {{3, 3}, {3, 3}})}};
  const FlatStorage storage(
      Device(), FlatLayout().add<double>("m.0", {3, 3}).add<double>("m.1", {3, 3}), 256);
  const RankGradients gradients = random_rank_gradients(random, problem);
  Group group("m", problem.groups[0].rule);
  for (const TensorSpec& tensor : problem.groups[0].tensors) {
    Array(storage.weight<Matrix>(tensor.name)).write(tensor.weights);
    Array(storage.gradient<Matrix>(tensor.name)).write(gradients[world_rank()].at(tensor.name));
    group.add(tensor.name, storage.weight<Matrix>(tensor.name),
              storage.gradient<Matrix>(tensor.name));
  }
  Optimizer(Device(), {group}, {}, on_world({.storage = storage})).step();

  Reference reference(problem);
  reference.step(reduced(gradients, Reduction::mean));
  for (const ReferenceTensor& tensor : reference.tensors) {
    CHECK(near(Array(storage.weight<Matrix>(tensor.spec.name)).read(),
               tensor.state.at(State::master), 1e-9));
  }
}
#endif

}  // namespace
}  // namespace fusestep::test
