// SPDX-License-Identifier: Apache-2.0
// One process's calls from C and Python on a node of eight GPUs, from the start of Kokkos to its
// end.

#include "backend/cuda_stand_in.hpp"
#include "bindings/placed_optimizer.hpp"

#include <fusestep/fusestep.h>

#include <cuda_runtime_api.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

namespace fusestep::test {
namespace {

namespace backend = detail::backend;
using Catch::Matchers::ContainsSubstring;
using Gpus = std::set<int>;

constexpr int callers_gpu = 2;
constexpr std::int64_t tensor_size = 100;

/// Does something of the caller's own on another GPU, and leaves no trace of that in the log.
template <class Action>
auto on_gpu(int gpu, const Action& action) {
  cudaSetDevice(gpu);
  const auto result = action();
  cudaSetDevice(callers_gpu);
  take_cuda_log();
  return result;
}

void* memory_on(int gpu) {
  return on_gpu(gpu, [] {
    void* address = nullptr;
    cudaMalloc(&address, tensor_size * sizeof(float));
    return address;
  });
}

backend::Stream stream_on(int gpu) {
  return on_gpu(gpu, [=] { return backend::new_stream(gpu, false); });
}

/// An array on this GPU, described as it would be if it came through DLPack.
AnyView array_on(int gpu) {
  detail::ViewRecord record = detail::record_in(true);
  record.data = memory_on(gpu);
  record.gpu = gpu;
  record.rank = 1;
  record.extents[0] = tensor_size;
  record.strides[0] = 1;
  return AnyView(record);
}

void check_only_used(int gpu, bool allocates = true) {
  const CudaLog log = take_cuda_log();
  CHECK(log.faults == std::vector<std::string>{});
  CHECK(log.allocated_on == (allocates ? Gpus{gpu} : Gpus{}));
  CHECK(log.launched_on == Gpus{gpu});
  CHECK(log.entered.count(0) == 0);
  CHECK(backend::current_gpu() == callers_gpu);
}

void train_from_c(int gpu) {
  fusestep_array weight{
      .type = FUSESTEP_FLOAT32, .rank = 1, .shape = {tensor_size}, .on_device = true};
  fusestep_array gradient = weight;
  weight.data = memory_on(gpu);
  gradient.data = memory_on(gpu);
  const fusestep_lamb lamb = fusestep_default_lamb();
  fusestep_group* group = nullptr;
  fusestep_optimizer* optimizer = nullptr;
  REQUIRE(fusestep_group_create(&group, "g", &lamb, nullptr) == FUSESTEP_OK);
  REQUIRE(fusestep_group_add(group, "w", &weight, &gradient, nullptr) == FUSESTEP_OK);
  const fusestep_status status = fusestep_create(&optimizer, &group, 1, nullptr, nullptr);
  INFO(fusestep_last_error());
  REQUIRE(status == FUSESTEP_OK);
  CHECK(fusestep_step(optimizer, nullptr) == FUSESTEP_OK);
  CHECK(fusestep_wait(optimizer) == FUSESTEP_OK);
  check_only_used(gpu);

  gradient.data = memory_on(7);
  CHECK(fusestep_rebind(optimizer, "w", nullptr, &gradient) == FUSESTEP_ERROR);
  CHECK_THAT(fusestep_last_error(), ContainsSubstring("is on GPU 7"));
  fusestep_destroy(optimizer);
  fusestep_group_destroy(group);
  CHECK(backend::current_gpu() == callers_gpu);
}

/// As PyTorch does: a step on the null stream, and then a capture on a stream of its own.
void capture_from_python(int gpu) {
  Group group("g", Adam{});
  std::vector<Binding> bindings;
  for (int k = 0; k < 100; ++k) {
    group.add(std::to_string(k), array_on(gpu), array_on(gpu));
    bindings.push_back({.tensor = std::to_string(k), .gradient = array_on(gpu)});
  }
  const backend::Stream captured = stream_on(gpu);
  const backend::Stream foreign = stream_on(7);
  const auto step = [&](Optimizer& optimizer) {
    optimizer.rebind(bindings);
    optimizer.set_learning_rate("g", 0.5);
    optimizer.step();
  };
  detail::PlacedOptimizer placed({.stream = 0}, {group}, Options{.clip_norm = 1});
  placed.call([](Optimizer& optimizer) { optimizer.step(); });
  check_only_used(gpu);

  auto* const native = reinterpret_cast<cudaStream_t>(captured);
  cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal);
  placed.use_stream(captured);
  placed.call(step);
  CHECK_THROWS_WITH(placed.call(&Optimizer::report), ContainsSubstring("graph"));
  cudaStreamEndCapture(native, nullptr);
  const CudaLog log = take_cuda_log();
  CHECK(log.faults == std::vector<std::string>{});
  CHECK(log.captured_launches > 0);

  placed.use_stream(0);
  placed.call(step);
  check_only_used(gpu, false);
  CHECK_THROWS_WITH(placed.use_stream(foreign), ContainsSubstring("belongs to GPU 7"));
  CHECK(backend::current_gpu() == callers_gpu);
}

void capture_without_a_first_step(int gpu) {
  const backend::Stream captured = stream_on(gpu);
  auto* const native = reinterpret_cast<cudaStream_t>(captured);
  cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal);
  CHECK_THROWS_WITH(detail::PlacedOptimizer({.gpu = gpu, .stream = captured}, {}, Options{}),
                    ContainsSubstring("first call"));
  cudaStreamEndCapture(native, nullptr);
  CHECK(take_cuda_log().faults == std::vector<std::string>{});
}

// One case, as Kokkos starts and ends only once in a process.
TEST_CASE("Each optimizer uses the GPU of its weights, and leaves the current one alone") {
  capture_without_a_first_step(5);
  train_from_c(5);
  CHECK(Kokkos::device_id() == 5);
  train_from_c(6);
  capture_from_python(3);
  CHECK(fusestep_finalize() == FUSESTEP_OK);
  CHECK(Kokkos::is_finalized());
  CHECK(backend::current_gpu() == callers_gpu);
}

}  // namespace
}  // namespace fusestep::test
