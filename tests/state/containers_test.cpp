// SPDX-License-Identifier: Apache-2.0
// Kokkos's other kinds of array. One step of SGD at rate 1 takes the gradient off each weight.

#include "support/rig.hpp"

#include <Kokkos_DualView.hpp>
#include <Kokkos_DynRankView.hpp>
#include <Kokkos_OffsetView.hpp>
#include <catch2/catch_test_macros.hpp>

namespace fusestep::test {
namespace {

using Device = Kokkos::DefaultExecutionSpace;
using Complex = Kokkos::complex<double>;

Optimizer descending(const AnyView& weight, const AnyView& gradient,
                     const TensorOptions& options = {}) {
  return {Device(), {Group("group", Sgd{.lr = 1}).add("w", weight, gradient, options)}};
}

template <class Layout>
void check_interior() {
  const Kokkos::View<double**, Layout> field("field", 4, 4);
  const Kokkos::View<double**, Layout> gradient(
      Kokkos::view_alloc("gradient", Kokkos::AllowPadding), 2, 2);
  Kokkos::deep_copy(gradient, 1);
  descending(Kokkos::subview(field, std::pair(1, 3), std::pair(1, 3)), gradient).step();
  CHECK(Array(field).read() == Values{0, 0, 0, 0, 0, -1, -1, 0, 0, -1, -1, 0, 0, 0, 0, 0});
}

TEST_CASE("The interior of a field is updated in place, in both layouts", "[state]") {
  check_interior<Kokkos::LayoutLeft>();
  check_interior<Kokkos::LayoutRight>();
}

TEST_CASE("An OffsetView and a DynRankView are taken as they are", "[state]") {
  const Kokkos::View<float**, Kokkos::LayoutRight> weight("weight", 2, 3);
  const Kokkos::DynRankView<float, Kokkos::LayoutLeft> gradient("gradient", 2, 3);
  Array(gradient).write({11, 21, 12, 22, 13, 23});
  descending(Kokkos::Experimental::OffsetView<float**, Kokkos::LayoutRight>(weight, {-1, 5}),
             gradient)
      .step();
  CHECK(Array(weight).read() == Values{-11, -12, -13, -21, -22, -23});
}

TEST_CASE("A DualView's two sides are kept in step", "[state]") {
  Kokkos::DualView<float*> weight("weight", 1);
  Kokkos::DualView<float*> gradient("gradient", 1);
  Optimizer optimizer = descending(weight, gradient);
  for (const float start : {5.0F, 9.0F}) {
    weight.view_host()(0) = start;
    gradient.view_host()(0) = 2;
    weight.modify_host();
    gradient.modify_host();
    optimizer.step();
    optimizer.zero_grad();
    weight.sync_host();
    gradient.sync_host();
    Kokkos::fence();
    CHECK(weight.view_host()(0) == start - 2);
    CHECK(gradient.view_host()(0) == 0);
  }
}

TEST_CASE("A complex weight is two real ones", "[state]") {
  const Kokkos::View<Complex**, Kokkos::LayoutLeft> field("field", 2, 2);
  const Kokkos::View<Complex*> gradient("gradient", 2);
  const Kokkos::View<Complex*> moment("moment", 2);
  Array(gradient).write({3, -4, 0, 12});
  const Group group =
      Group("group", Adam{.lr = 0.5}).add("w", Kokkos::subview(field, 1, Kokkos::ALL), gradient);
  Optimizer optimizer(Device(), {group}, {.skip_non_finite = true});
  optimizer.step();
  optimizer.read_state("w", State::first_moment, moment);
  CHECK(optimizer.report().gradient_norm == 13);
  CHECK(near(Array(field).read(), {0, 0, -0.5, 0.5, 0, 0, 0, -0.5}));
  CHECK(near(Array(moment).read(), {0.3, -0.4, 0, 1.2}));
  CHECK(refused([&] { descending(moment, Kokkos::View<double*>("real", 2)); },
                {"gradient", "(2) complex"}));
}

TEST_CASE("A real factor or bound serves both parts of a complex weight", "[state]") {
  const Kokkos::View<Complex*> weight("weight", 2);
  const Kokkos::View<Complex*> gradient("gradient", 2);
  const Kokkos::View<Complex*> upper("upper", 2);
  Array(gradient).write({4, -4, 8, -8});
  Array(upper).write({9, 9, 9, 3});
  descending(weight, gradient,
             {.lower_bound = Array(Type::fp64, {-0.5, -9}).view(),
              .upper_bound = upper,
              .step_factor = Array(Type::fp64, {0.25, 0.5}).view()})
      .step();
  CHECK(Array(weight).read() == Values{-0.5, 1, -4, 3});
  CHECK(refused([&] { descending(weight, gradient, {.step_factor = upper}); },
                {"step_factor", "complex"}));
}

}  // namespace
}  // namespace fusestep::test
