// SPDX-License-Identifier: Apache-2.0
#include "support/tools.hpp"
#include "support/twin.hpp"

#include <catch2/catch_test_macros.hpp>

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <new>

namespace fusestep::test {
namespace {

/// While this object lives, the process can map only `bytes` more bytes.
class ScarceMemory {
 public:
  explicit ScarceMemory(rlim_t bytes) {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &former_);
    const rlimit limit{pages * static_cast<rlim_t>(getpagesize()) + bytes, former_.rlim_max};
    setrlimit(RLIMIT_AS, &limit);
  }
  ScarceMemory(const ScarceMemory&) = delete;
  ScarceMemory& operator=(const ScarceMemory&) = delete;
  ~ScarceMemory() { setrlimit(RLIMIT_AS, &former_); }

  /// An emulator accepts the limit and ignores it.
  static bool is_possible() {
    const ScarceMemory scarce(rlim_t{1} << 30U);
    rlimit present{};
    getrlimit(RLIMIT_AS, &present);
    return present.rlim_cur != RLIM_INFINITY;
  }

 private:
  rlimit former_{};
};

bool allocates_plainly() {
  return !device_memory_is_poisoned() &&
         std::is_same_v<Kokkos::DefaultExecutionSpace, Kokkos::DefaultHostExecutionSpace>;
}

TEST_CASE("100,000 steps with rebinding and reports leak nothing", "[kernels]") {
  if (!allocates_plainly()) SKIP("reads the C library's own count");
  Random random(1);
  Rig rig({{random_group(random, "w", Lamb{}, all_precisions()[8], {9})},
           {.clip_norm = 1, .loss_scaling = LossScaling{}, .accumulation = {.calls = 2}}});
  const Model::Tensor& tensor = rig.tensors.at("w.0");
  const auto run = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      rig.optimizer.step();
      if (step % 10 != 0) continue;
      rig.optimizer.rebind("w.0", tensor.weight.view(), tensor.gradient.view());
      rig.optimizer.set_learning_rate("w", 1e-3);
      static_cast<void>(rig.optimizer.report());
    }
    return mallinfo2().uordblks;
  };
  const std::size_t before = run(100);
  // The margin allows for freed blocks that the allocator caches. A leak of one block every hundred
  // steps would exceed it.
  CHECK(run(100'000) <= before + 16'000);
  CHECK(rig.optimizer.report().steps == 50'050);
}

TEST_CASE("Running out of memory at any point of add_group leaves the optimizer usable",
          "[kernels]") {
  if (!allocates_plainly() || !ScarceMemory::is_possible()) SKIP("limits the address space");
  Random random(2);
  const Problem problem{{random_group(random, "w", Lamb{.lr = 0.1}, all_precisions()[0], {50})},
                        {.accumulation = {.calls = 2}}};
  Twin twin(problem);
  // Many tensors, so that the host's tables fail as well as the state and the window.
  constexpr std::size_t count = 20'000;
  constexpr std::size_t size = 400;
  const Kokkos::View<float*> weights("weights", count * size);
  Group large("large", Adam{});
  for (std::size_t k = 0; k < count; ++k) {
    large.add(std::to_string(k), Kokkos::View<float*>(weights.data() + k * size, size), {});
  }

  std::string last_error;
  for (rlim_t room = 1 << 18;; room += room / 2) {
    try {
      const ScarceMemory scarce(room);
      twin.optimizer.add_group(large);
      break;
    } catch (const Error& error) {
      last_error = error.what();
    } catch (const std::bad_alloc&) {
      CHECK(refused([&] { static_cast<void>(twin.optimizer.rule("large")); }, {"large"}));
    }
    REQUIRE(twin.step_both(random_gradients(random, problem)));
  }
  CHECK(mentions(last_error, {"out of memory", "FuseStep::"}));
  for (int call = 0; call < 2; ++call) CHECK(twin.step_both(random_gradients(random, problem)));
}

TEST_CASE("Names and counts past the limits are refused", "[kernels]") {
  const auto build = [](const std::vector<Group>& groups) {
    return [=] { const Optimizer optimizer(Kokkos::DefaultExecutionSpace(), groups); };
  };
  const Kokkos::View<float*> weight("weight", 1);
  CHECK(error_of(build({Group("g", Adam{}).add(std::string(4096, 'n'), weight, {})})).empty());
  CHECK(refused(build({Group("g", Adam{}).add(std::string(4097, 'n'), weight, {})}),
                {"4097", "4096"}));
  CHECK(refused(build(std::vector(100'001, Group("g", Adam{}))), {"100001 groups", "100000"}));
}

}  // namespace
}  // namespace fusestep::test
