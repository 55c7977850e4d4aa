// SPDX-License-Identifier: Apache-2.0
#include "support/tuned.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>

namespace fusestep::test {
namespace {

using Device = Kokkos::DefaultExecutionSpace;
using Left = Kokkos::LayoutLeft;
using Right = Kokkos::LayoutRight;

/// One Lion step takes 0.125 times the gradient's sign off each weight.
Verdict steps_right(const AnyView& weight, const AnyView& gradient) {
  const Array weights(weight);
  Values values(weights.size());
  Values signs(weights.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<double>(i % 16);
    signs[i] = static_cast<double>(i % 3) - 1;
  }
  weights.write(values);
  Array(gradient).write(signs);
  Optimizer(Device(), {Group("group", Lion{.lr = 0.125}).add("w", weight, gradient)}).step();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] -= 0.125 * signs[i];
  return same_bits(weights.read(), values);
}

template <class View, class... Extents>
Verdict steps_right_as(Extents... extents) {
  return steps_right(View("weight", extents...), View("gradient", extents...));
}

TEST_CASE("Views of any rank, layout and element type are taken", "[state]") {
  CHECK(steps_right_as<Kokkos::View<double>>());
  CHECK(steps_right_as<Kokkos::View<float**, Left>>(5, 3));
  CHECK(steps_right_as<Kokkos::View<float**, Right>>(5, 3));
  CHECK(steps_right_as<Kokkos::View<float**, Right>>(5, 0));
  CHECK(steps_right_as<Kokkos::View<Float16* [2][3], Left>>(4));
  CHECK(steps_right_as<Kokkos::View<BFloat16********, Right>>(2, 1, 2, 1, 3, 1, 2, 2));
  CHECK(steps_right_as<Kokkos::View<Kokkos::Experimental::half_t*>>(9));
  CHECK(steps_right_as<Kokkos::View<Kokkos::Experimental::bhalf_t*>>(9));
}

TEST_CASE("Unmanaged, constant, strided but contiguous, and unallocated Views are taken",
          "[state]") {
  const Kokkos::View<float*> buffer("buffer", 64);
  float* const data = buffer.data();
  CHECK(steps_right(Kokkos::View<float*>(data + 1, 7), Kokkos::View<const float*>(data + 8, 7)));
  CHECK(steps_right(
      Kokkos::View<float**, Kokkos::LayoutStride>(data, Kokkos::LayoutStride(4, 1, 3, 4)),
      Kokkos::View<float**, Left>(data + 12, 4, 3)));
  // With one column the two layouts have the same order.
  CHECK(steps_right(Kokkos::View<float**, Left>(data, 5, 1),
                    Kokkos::View<float**, Right>(data + 5, 5, 1)));
  CHECK(steps_right(Kokkos::View<float*>(), Kokkos::View<float*>()));
}

TEST_CASE("An optimizer runs on the host space whatever the default is", "[state]") {
  const Kokkos::View<float*, Kokkos::HostSpace> weight("weight", 1);
  const Kokkos::View<float*, Kokkos::HostSpace> gradient("gradient", 1);
  weight(0) = gradient(0) = 1;
  Optimizer optimizer(Kokkos::DefaultHostExecutionSpace(),
                      {Group("group", Adam{.lr = 0.1}).add("w", weight, gradient)});
  optimizer.step();
  CHECK(optimizer.report().applied);
  CHECK(near({weight(0)}, {0.9}));
}

TEST_CASE("The optimizer keeps managed Views alive, and lets them go", "[state]") {
  const Kokkos::View<float*> weight("weight", 3);
  const Kokkos::View<float*> gradient("gradient", 3);
  {
    Optimizer optimizer(Device(), {Group("group", Adam{}).add("w", weight, gradient)});
    CHECK(weight.use_count() > 1);
    CHECK(gradient.use_count() > 1);
    optimizer.rebind("w", {}, Kokkos::View<float*>("other", 3));
    optimizer.step();
    CHECK(optimizer.report().applied);
    CHECK(gradient.use_count() == 1);
  }
  CHECK(weight.use_count() == 1);
}

TEST_CASE("State is copied element (i, j) to (i, j), whatever the layouts", "[state]") {
  const Kokkos::View<float**, Left> weight("weight", 2, 3);
  const Kokkos::View<float**, Left> left("left", 2, 3);
  const Kokkos::View<float**, Right, Kokkos::HostSpace> right("right", 2, 3);
  const auto on_host = [&] { return Values(right.data(), right.data() + 6); };
  const Tuned tuned({.chunk_size = 4, .memory_is_remote = GENERATE(false, true)});
  Optimizer optimizer(Device(), {Group("group", Adam{}).add("w", weight, {})});

  std::ranges::copy(std::vector<float>{11, 12, 13, 21, 22, 23}, right.data());
  const State state = GENERATE(State::first_moment, State::master);
  optimizer.write_state("w", state, right);
  optimizer.read_state("w", state, left);
  CHECK(Array(left).read() == Values{11, 21, 12, 22, 13, 23});
  CHECK(Array(weight).read() == (state == State::master ? Array(left).read() : Values(6)));

  Array(left).write({1, 4, 2, 5, 3, 6});
  optimizer.write_state("w", state, left);
  optimizer.read_state("w", state, right);
  CHECK(on_host() == Values{1, 2, 3, 4, 5, 6});
}

TEST_CASE("Empty tensors may stand anywhere in the list", "[state]") {
  const Rule rule = GENERATE(Rule(Adam{.lr = 0.1}), Rule(Lamb{.lr = 0.1}));
  const auto all_step = [&](const std::vector<std::size_t>& sizes) {
    const Values ones(sizes.size(), 1);
    const Array weights(Type::fp32, ones);
    const Array gradients(Type::fp32, ones);
    Group group("group", rule);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const auto part = [&](const Array& array) {
        return Kokkos::View<float*>(static_cast<float*>(array.view().impl_record().data) + i,
                                    sizes[i]);
      };
      group.add(std::to_string(i), part(weights), part(gradients));
    }
    Optimizer(Device(), {group}, {.skip_non_finite = true}).step();
    Values expected;
    for (const std::size_t size : sizes) expected.push_back(size == 0 ? 1 : 0.9);
    return near(weights.read(), expected);
  };
  CHECK(all_step({1, 1, 0, 1, 0}));
  CHECK(all_step({0}));
  for (std::size_t place = 0; place < 100; ++place) {
    std::vector<std::size_t> sizes(100, 1);
    sizes[place] = 0;
    CAPTURE(place);
    CHECK(all_step(sizes));
  }
}

TEST_CASE("An optimizer without tensors steps", "[state]") {
  const Problem problem = GENERATE(Problem{}, one_group(Lamb{}, {}, {.clip_norm = 1}));
  Twin twin(problem);
  CHECK(twin.step_both({}));
}

TEST_CASE("Misaligned Views step as aligned ones do, and their neighbours stay", "[state]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  Random random(5);
  Problem problem = every_precision(random, {1, 7, 1023, 1024, 1025}, {.clip_norm = 1});
  const Gradients gradients = random_gradients(random, problem);
  const auto stepped_at = [&](std::size_t offset) {
    for (GroupSpec& group : problem.groups) {
      for (TensorSpec& tensor : group.tensors) tensor.offset = offset;
    }
    Rig rig(problem);
    rig.step(gradients);
    rig.optimizer.zero_grad();
    CHECK(rig.guards_intact());
    return rig.readout_with_report();
  };
  const Readout aligned = stepped_at(0);
  for (const std::size_t offset : {1, 3, 7}) CHECK(same_bits(stepped_at(offset), aligned));
}

// Needs 16 GiB, so it runs only when asked for by its tag.
TEST_CASE("A tensor of more than 2^31 elements is covered once", "[.huge]") {
  constexpr std::size_t count = (std::size_t{1} << 31U) + 5;
  const Kokkos::View<std::uint16_t*> bits("bits", 2 * count);
  Kokkos::deep_copy(bits, encode(Type::bf16, 1));
  auto* const data = reinterpret_cast<BFloat16*>(bits.data());
  Group group("group", Lion{.lr = 0.125}, {.master = Master::none});
  group.add("w", Kokkos::View<BFloat16*>(data, count),
            Kokkos::View<BFloat16*>(data + count, count));
  Optimizer(Device(), {group}).step();

  const auto host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), bits);
  const std::uint16_t* const middle = host.data() + count;
  CHECK(std::count(middle - count, middle, encode(Type::bf16, 0.875)) == count);
  CHECK(std::count(middle, middle + count, encode(Type::bf16, 1)) == count);
}

}  // namespace
}  // namespace fusestep::test
