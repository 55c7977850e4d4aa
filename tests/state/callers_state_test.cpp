// SPDX-License-Identifier: Apache-2.0
// What the PyTorch classes rely on, in the memory of the build's device.
#include "state/callers_state.hpp"

#include "step/engine.hpp"
#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <array>

namespace fusestep::test {
namespace {

/// Lion on two bf16 tensors of ones, whose moments, masters and counts are the test's own.
struct CallerWithState {
  struct Tensor {
    Array weight{Type::bf16, Values(9000, 1)};
    Array gradient{Type::bf16, Values(9000, 1)};
    Array moment{Type::fp32, Values(9000)};
    Array master{Type::fp32, Values(9000, 1)};
    Array count{Type::fp32, {0}};
  };

  [[nodiscard]] Group group() const {
    Group all("group", Lion{.lr = 0x1p-12, .beta2 = 0.5});
    for (const Tensor& tensor : tensors) {
      all.add(&tensor == tensors.data() ? "a" : "b", tensor.weight.view(), tensor.gradient.view());
      all.impl_description().tensors.back().callers_arrays =
          std::vector<std::string>{"first_moment", "master"};
    }
    return all;
  }

  /// Binds state to the first `count` tensors. The others get none.
  void bind_first(std::size_t count) const {
    std::array<detail::StateBinding, 2> bindings{};
    for (std::size_t k = 0; k < count; ++k) {
      const Tensor& tensor = tensors.at(k);
      bindings.at(k) = {{{"first_moment", tensor.moment.view().impl_record().data},
                         {"master", tensor.master.view().impl_record().data}},
                        detail::DeviceScalar::of(tensor.count.view())};
    }
    const std::array groups{detail::GroupCount{{0, 2}, group_count.data()}};
    bind_state(optimizer.impl_engine().state, bindings, groups);
  }

  [[nodiscard]] std::int64_t shown_by_group() const {
    std::int64_t count = 0;
    Kokkos::deep_copy(count, group_count);
    return count;
  }

  std::array<Tensor, 2> tensors{};
  Kokkos::View<std::int64_t> group_count{"group_count"};
  Optimizer optimizer{Kokkos::DefaultExecutionSpace(), {group()}};
};

TEST_CASE("The kernels update the caller's state, and leave a tensor that has none", "[state]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  CallerWithState caller;
  const auto& [a, b] = caller.tensors;
  caller.bind_first(1);
  caller.optimizer.step();
  CHECK(a.moment.read() == Values(9000, 0.5));
  CHECK(a.master.read() == Values(9000, 1 - 0x1p-12));
  CHECK(b.moment.read() == Values(9000));

  caller.bind_first(2);
  a.moment.write(Values(9000, 3));
  caller.optimizer.step();
  CHECK(a.moment.read() == Values(9000, 2));
  CHECK(a.count.read() == Values{2});
  CHECK(b.count.read() == Values{1});
  CHECK(caller.shown_by_group() == 2);
}

TEST_CASE("The caller's counts can be set, and stay exact where a float is not", "[state]") {
  const Tuned tuned({.gpu_walk_team = GENERATE(from_range(walks()))});
  CallerWithState caller;
  const auto& [a, b] = caller.tensors;
  caller.bind_first(2);
  b.count.write({0x1p24});
  for (int step = 0; step < 3; ++step) caller.optimizer.step();
  CHECK(a.count.read() == Values{3});
  CHECK(caller.shown_by_group() == (1 << 24) + 3);

  Kokkos::deep_copy(caller.group_count, 7);
  caller.optimizer.step();
  CHECK(a.count.read() == Values{8});
  CHECK(b.count.read() == Values{8});
}

}  // namespace
}  // namespace fusestep::test
