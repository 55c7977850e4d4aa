// SPDX-License-Identifier: Apache-2.0
// The C interface on device memory, which only C++ can allocate here.

#include "bindings/placed_optimizer.hpp"
#include "support/array.hpp"
#include "support/tools.hpp"
#include "support/verdict.hpp"

#include <fusestep/fusestep.h>

#include <catch2/catch_test_macros.hpp>

namespace fusestep::test {
namespace {

namespace backend = detail::backend;

/// An optimizer of plain SGD at rate 1, over weights of 0 with gradients of 1.
struct DeviceSgd {
  static constexpr std::int64_t size = 5000;

  DeviceSgd() = default;
  DeviceSgd(const DeviceSgd&) = delete;
  DeviceSgd& operator=(const DeviceSgd&) = delete;
  ~DeviceSgd() { fusestep_destroy(optimizer); }

  fusestep_status create(const fusestep_options& options) {
    const auto described = [](const Array& array) {
      return fusestep_array{.data = array.view().impl_record().data,
                            .type = FUSESTEP_FLOAT32,
                            .rank = 1,
                            .shape = {size},
                            .on_device = true};
    };
    fusestep_sgd sgd = fusestep_default_sgd();
    sgd.lr = 1;
    fusestep_group* group = nullptr;
    const fusestep_array arrays[] = {described(weight), described(gradient)};
    fusestep_group_create(&group, "g", &sgd, nullptr);
    fusestep_group_add(group, "w", &arrays[0], &arrays[1], nullptr);
    const fusestep_status status = fusestep_create(&optimizer, &group, 1, &options, nullptr);
    fusestep_group_destroy(group);
    return status;
  }

  Array weight{Type::fp32, Values(size, 0)};
  Array gradient{Type::fp32, Values(size, 1)};
  fusestep_optimizer* optimizer = nullptr;
};

TEST_CASE("C runs where its weights are, and without a stream its step has ended on return",
          "[device_arrays]") {
  DeviceSgd sgd;
  REQUIRE(sgd.create(fusestep_default_options()) == FUSESTEP_OK);
  CHECK(watch([&] { CHECK(fusestep_step(sgd.optimizer, nullptr) == FUSESTEP_OK); }).fences ==
        std::vector<std::string>(backend::has_device ? 1 : 0, "FuseStep::Optimizer::own_stream"));
  CHECK(watch([&] { CHECK(fusestep_wait(sgd.optimizer) == FUSESTEP_OK); }).fences.front() ==
        "FuseStep::wait");
  CHECK(sgd.weight.read() == Values(DeviceSgd::size, -1));
}

TEST_CASE("C's step follows the caller's work on the caller's stream", "[device_arrays]") {
  DeviceSgd sgd;
  fusestep_options options = fusestep_default_options();
  if (!backend::has_device) {
    options.stream = 1;
    CHECK(sgd.create(options) == FUSESTEP_UNSUPPORTED);
    return;
  }
  options.device_id = backend::gpu_of(backend::Space());
  const backend::Stream stream = backend::new_stream(static_cast<int>(options.device_id), false);
  options.stream = static_cast<std::intptr_t>(stream);
  REQUIRE(sgd.create(options) == FUSESTEP_OK);

  const backend::Space callers = backend::instance_on(stream);
  const Kokkos::View<float*> gradient(static_cast<float*>(sgd.gradient.view().impl_record().data),
                                      DeviceSgd::size);
  for (int step = 1; step <= 10; ++step) {
    Kokkos::deep_copy(callers, gradient, static_cast<float>(step));
    CHECK(fusestep_step(sgd.optimizer, nullptr) == FUSESTEP_OK);
  }
  CHECK(sgd.weight.read() == Values(DeviceSgd::size, -55));
}

TEST_CASE("C is refused a GPU that is not there", "[device_arrays]") {
  DeviceSgd sgd;
  fusestep_options options = fusestep_default_options();
  options.device_id = backend::gpu_count();
  CHECK(sgd.create(options) == (backend::has_device ? FUSESTEP_ERROR : FUSESTEP_UNSUPPORTED));
  CHECK(mentions(fusestep_last_error(), {"GPU"}));
}

TEST_CASE("A call joins the capture of a stream that Kokkos has not met",
          "[device_arrays][graph]") {
  if (!backend::has_device) SKIP("needs streams");
  const int gpu = backend::gpu_of(backend::Space());
  const Array weight(Type::fp32, {0});
  const Array gradient(Type::fp32, {1});
  detail::PlacedOptimizer placed(
      {.stream = backend::new_stream(gpu, false)},
      {Group("g", Sgd{.lr = 1}).add("w", weight.view(), gradient.view())}, Options{});
  const auto step = [](Optimizer& optimizer) { optimizer.step(); };
  placed.call(step);
  CHECK(weight.read() == Values{-1});

  const backend::Stream captured = backend::new_stream(gpu, false);
  const backend::Space callers = backend::instance_on(captured);
  const auto replay = backend::capture(callers, [&] {
    const Activity activity = watch([&] {
      placed.use_stream(captured);
      placed.call(step);
    });
    CHECK(activity.allocations.empty());
    CHECK(activity.fences.empty());
  });
  replay();
  replay();
  CHECK(placed.call(&Optimizer::report).steps == 3);
  CHECK(weight.read() == Values{-3});
}

TEST_CASE("An array that its owner puts on the device is never updated by the host",
          "[device_arrays]") {
  // Whether or not the host can reach it, as it can on an MI300A.
  detail::ViewRecord record = detail::record_in(true);
  CHECK(record.on_device == backend::has_device);
  CHECK(record.host_reaches == !backend::has_device);

  record.on_device = record.host_reaches = true;
  record.gpu = 5;
  detail::Target target;
  target.follow(AnyView(detail::record_in(false)));
  CHECK(!target.on_device);
  target.follow(AnyView(record));
  CHECK(target.on_device);
  CHECK(target.gpu == 5);
}

}  // namespace
}  // namespace fusestep::test
