// SPDX-License-Identifier: Apache-2.0
#include "device/launch.hpp"
#include "kernels/kernels.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

/// Runs `Pass::run<Real>(walk, tables, chunk index)` in each chunk's arithmetic type.
template <class Pass>
struct ChunkKernel {
  static constexpr const char* label = Pass::label;
  Tables tables;
  std::int64_t own_gradients = 0;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t index) const {
    if (tables.tensors[tables.chunks[index].tensor].weight_type == DataType::float64) {
      Pass::template run<double>(walk.template of<double>(), *this, index);
    } else {
      Pass::template run<float>(walk, *this, index);
    }
  }
};

struct Accumulate {
  static constexpr const char* label = "FuseStep::Optimizer::accumulate";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void run(const Walk& walk,
                                              const ChunkKernel<Accumulate>& kernel,
                                              std::int64_t index) {
    const Tables& tables = kernel.tables;
    const Chunk chunk = tables.chunks[index];
    const BindingRecord& binding = tables.bindings[chunk.tensor];
    if (!tables.control->call.takes_gradients || binding.has_gradient == 0) return;
    const Numbers gradient =
        Numbers{binding.gradient, tables.tensors[chunk.tensor].gradient_type}.from(chunk.begin);
    const Numbers window = tables.own_gradient(chunk, true);
    const bool adds = tables.progress[chunk.tensor].in_window;

    walk.strips(chunk.count, [&](int offset, int n) {
      alignas(64) Real scratch[2][Walk::strip];
      const auto fetched = fetch<Walk, Real>(gradient, offset, n);
      const auto earlier = adds ? fetch<Walk, Real>(window, offset, n) : Pack<Walk, Real>{};
      const Real* terms = widen<Walk>(gradient.type, fetched, n, scratch[0]);
      if (adds) {
        Real* sums = widen<Walk>(window.type, earlier, n, scratch[1]);
        Walk::each(n, [&](int i) { sums[i] += terms[i]; });
        store<Walk>(window, offset, n, sums);
      } else {
        store<Walk>(window, offset, n, terms);
      }
    });
  }
};

/// In double, the squares of finite floats cannot overflow; so a sum that is not finite shows an
/// element that is not, and no separate test is needed.
struct Measure {
  static constexpr const char* label = "FuseStep::Optimizer::measure";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void run(const Walk& walk, const ChunkKernel<Measure>& kernel,
                                              std::int64_t index) {
    const Tables& tables = kernel.tables;
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const bool has_own = tables.has_own_gradient(chunk.tensor);
    const Numbers gradient = kernel.own_gradients != 0 ? tables.own_gradient(chunk, has_own)
                                                       : tables.gradient(chunk, has_own);
    const bool present = gradient.data != nullptr && tables.has_gradient(chunk.tensor);
    const int count = present ? chunk.count : 0;
    double* total = tables.partials + 2 * index;
    if constexpr (!Walk::is_one_thread && std::is_same_v<Real, float>) {
      // With only one array to read, a GPU thread needs all its 16 bytes in flight.
      if (is_16_bit_float(gradient.type)) {
        return sum<Real>(walk.template of<std::uint16_t>(), gradient, count, total);
      }
    }
    sum<Real>(walk, gradient, count, total);
  }

  template <class Real, class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION static void sum(const ChunkWalk& chunk_walk, Numbers gradient,
                                              int count, double* total) {
    const auto add = [&]<class Walk>(const Walk&, int offset, int n, auto* squares) {
      alignas(64) Real scratch[Walk::strip];
      squares->add(load<Walk>(gradient, offset, n, scratch), n, gradient.stream(), offset);
    };
    chunk_walk.template sum_strips<1>(count, Streams<1>{{gradient.stream()}}, total, add);
  }
};

struct ZeroGradients {
  static constexpr const char* label = "FuseStep::Optimizer::zero_grad";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void run(const Walk& walk,
                                              const ChunkKernel<ZeroGradients>& kernel,
                                              std::int64_t index) {
    const Chunk chunk = kernel.tables.chunks[index];
    const Numbers gradient{kernel.tables.bindings[chunk.tensor].gradient,
                           kernel.tables.tensors[chunk.tensor].gradient_type};
    if (gradient.data == nullptr) return;
    walk.strips(chunk.count, [&](int offset, int n) {
      if (is_16_bit_float(gradient.type)) {
        Walk::write(gradient.at<std::uint16_t>(chunk.begin + offset), n,
                    [](int) { return std::uint16_t{0}; });
      } else {
        Walk::write(gradient.at<Real>(chunk.begin + offset), n, [](int) { return Real(0); });
      }
    });
  }
};

struct RefreshMastersKernel {
  static constexpr const char* label = "FuseStep::Optimizer::refresh_masters";
  Tables tables;
  std::int64_t first_chunk;
  std::int64_t first_tensor;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = tables.chunks[first_chunk + item];
    const Weights weights = tables.weights(chunk);
    if (weights.master_data == nullptr || chunk.tensor < first_tensor) return;
    walk.strips(chunk.count, [&](int offset, int n) {
      if (weights.master == Master::remainder) {
        Walk::write(weights.remainders() + offset, n, [](int) { return std::int16_t{0}; });
      } else {
        alignas(64) float scratch[Walk::strip];
        Walk::put(weights.masters() + offset, n, load<Walk>(weights.visible, offset, n, scratch));
      }
    });
  }
};

/// Copies the weights into each state array that starts as them.
struct StartStateKernel {
  static constexpr const char* label = "FuseStep::Optimizer::start_state";
  Tables tables;
  std::int64_t first_chunk;
  std::int64_t first_tensor;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = tables.chunks[first_chunk + item];
    if (chunk.tensor < first_tensor) return;
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    for (int k = 0; k < tensor.state_count; ++k) {
      if (has_bit(tensor.weight_like_arrays, k)) copy_weights(walk, tables, chunk, tensor.state[k]);
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void copy_weights(const Walk& walk, const Tables& tables,
                                                       const Chunk& chunk, void* array) {
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    const std::int64_t in_shard = chunk.begin - tensor.owned_begin;
    if (tensor.weight_type == DataType::float64) {
      tables.weights(chunk).copy_to(walk.template of<double>(), chunk.count,
                                    static_cast<double*>(array) + in_shard);
    } else {
      tables.weights(chunk).copy_to(walk, chunk.count, static_cast<float*>(array) + in_shard);
    }
  }
};

}  // namespace

void launch_accumulate(const Device& device, const Tables& tables, std::int64_t chunks) {
  launch_walk(device, chunks, ChunkKernel<Accumulate>{tables}, tables.chunks);
}

void launch_measure(const Device& device, const Tables& tables, std::int64_t chunks,
                    bool own_gradients) {
  launch_walk(device, chunks, ChunkKernel<Measure>{tables, own_gradients ? 1 : 0}, tables.chunks);
}

void launch_zero_gradients(const Device& device, const Tables& tables, std::int64_t chunks) {
  launch_walk(device, chunks, ChunkKernel<ZeroGradients>{tables}, tables.chunks);
}

void launch_refresh_masters(const Device& device, const Tables& tables, Range chunks,
                            std::int64_t first_tensor) {
  launch_walk(device, chunks.size(), RefreshMastersKernel{tables, chunks.begin, first_tensor},
              tables.chunks + chunks.begin);
}

void launch_start_state(const Device& device, const Tables& tables, Range chunks,
                        std::int64_t first_tensor) {
  launch_walk(device, chunks.size(), StartStateKernel{tables, chunks.begin, first_tensor},
              tables.chunks + chunks.begin);
}

}  // namespace fusestep::detail
