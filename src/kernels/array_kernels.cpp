// SPDX-License-Identifier: Apache-2.0
#include "kernels/chunk_kernel.hpp"
#include "kernels/digest.hpp"
#include "kernels/kernels.hpp"
#include "kernels/window_sum.hpp"
#include "kernels/zero_gradient.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

template <class Real, class Walk>
FUSESTEP_FLAT_FUNCTION void rescale(const Walk& walk, Numbers sums, int count, double factor) {
  walk.strips(count, [&](int offset, int n) {
    alignas(64) Real scratch[Walk::strip];
    const Real* before = load<Walk>(sums, offset, n, scratch);
    Walk::each(n, [&](int i) { scratch[i] = before[i] * Real(factor); });
    store<Walk>(sums, offset, n, scratch);
  });
}

struct RescaleReduced {
  static constexpr const char* label = "FuseStep::Optimizer::rescale";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    void* const reduced = tables.tensors[chunk.tensor].reduced;
    if (reduced == nullptr) return;
    const DataType type = arithmetic_type(tables.tensors[chunk.tensor].weight_type);
    rescale<Real>(walk, {tables.part_of<Real>(reduced, chunk), type}, chunk.count,
                  tables.control->call.rescale);
  }
};

struct Accumulate {
  static constexpr const char* label = "FuseStep::Optimizer::accumulate";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    if (const double factor = tables.control->call.rescale;
        factor != 1 && tables.progress[chunk.tensor].in_window &&
        tables.tensors[chunk.tensor][TensorArray::window] != nullptr) {
      rescale<Real>(walk, tables.window(chunk), chunk.count, factor);
    }
    add<Real>(walk, tables, chunk);
    if (tables.zeroes_gradients != 0) zero_gradient<Real>(walk, tables, index);
  }

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void add(const Walk& walk, const Tables& tables, Chunk chunk) {
    const BindingRecord& binding = tables.bindings[chunk.tensor];
    if (!tables.control->call.takes_gradients || binding.has_gradient == 0) return;
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    if (tensor[TensorArray::window] == nullptr) return;  // each call is reduced at once
    const Numbers window = tables.window(chunk);
    const Numbers earlier{tables.progress[chunk.tensor].in_window ? window.data : nullptr,
                          window.type};
    add_to_window<Real>(walk, earlier, tables.bound_gradient(chunk), window, chunk.count);
  }
};

/// Sums the gradient's squares. In double, the squares of finite floats cannot overflow. So the sum
/// is infinite or NaN only if an element is, and no separate test is needed.
struct Measure {
  static constexpr const char* label = "FuseStep::Optimizer::measure";
  std::int64_t own_gradients;

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    if (!tables.control->call.closes_window) return;
    const Chunk chunk = tables.chunks[index];
    const bool has_own = tables.has_own_gradient(chunk.tensor);
    const StridedNumbers gradient =
        own_gradients != 0 ? tables.own_gradient(chunk, has_own) : tables.gradient(chunk, has_own);
    const bool present = gradient.exists() && tables.has_gradient(chunk.tensor);
    const int count = present ? chunk.count : 0;
    double* total = tables.partials_of(index);
    if (const CellLimits* limits = tables.tensors[chunk.tensor].limits; can_freeze(limits)) {
      const auto add = [&]<class Strip>(const Strip&, int offset, int n, auto* squares) {
        alignas(64) Real scratch[Strip::strip];
        const Real* all = gradient.load<Strip>(offset, n, scratch);
        squares->add(limits->without_frozen<Strip>(all, chunk.begin + offset, n, scratch), n,
                     gradient.feed_if_dense(), offset);
      };
      return walk.template sum_strips<1>(count, Feeds<1>{{Feed::irregular()}}, total, add);
    }
    if constexpr (!Walk::is_one_thread && std::is_same_v<Real, float>) {
      // With only one array to read, a GPU thread needs all its 16 bytes in flight.
      if (is_16_bit_float(gradient.type())) {
        return sum<Real>(walk.template of<std::uint16_t>(), gradient, count, total);
      }
    }
    sum<Real>(walk, gradient, count, total);
  }

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION static void sum(const Walk& walk, const StridedNumbers& gradient,
                                              int count, double* total) {
    if constexpr (Walk::is_one_thread) {
      const auto add = [&](const Walk&, int offset, int n, auto* squares) {
        alignas(64) Real scratch[Walk::strip];
        squares->add(gradient.load<Walk>(offset, n, scratch), n, gradient.feed_if_dense(), offset);
      };
      walk.template sum_strips<1>(count, Feeds<1>{{gradient.feed()}}, total, add);
    } else {
      walk.template sum_squares<Real>(gradient, count, total);
    }
  }
};

struct ZeroGradients {
  static constexpr const char* label = "FuseStep::Optimizer::zero_grad";

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    zero_gradient<Real>(walk, tables, index);
  }
};

struct RefreshMastersKernel {
  static constexpr const char* label = "FuseStep::Optimizer::refresh_masters";
  Tables tables;
  std::int64_t first_chunk;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = tables.chunks[first_chunk + item];
    const Weights weights = tables.weights(chunk);
    if (weights.master_data == nullptr) return;
    walk.strips(chunk.count, [&](int offset, int n) {
      if (weights.master == Master::remainder) {
        Walk::write(weights.remainders() + offset, n, [](int) { return std::int16_t{0}; });
      } else {
        alignas(64) float scratch[Walk::strip];
        Walk::put(weights.masters() + offset, n, weights.visible.load<Walk>(offset, n, scratch));
      }
    });
  }
};

/// Stores the masters as a step would load them.
struct FollowWeightsKernel {
  static constexpr const char* label = "FuseStep::Optimizer::follow_weights";
  Tables tables;
  std::int64_t first_chunk;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = tables.chunks[first_chunk + item];
    const Weights weights = tables.weights(chunk);
    if (!weights.follows_visible) return;
    walk.strips(chunk.count, [&](int offset, int n) {
      alignas(64) float scratch[Walk::strip];
      const float* values = weights.load<Walk>(offset, n, scratch);
      if (weights.master == Master::remainder) {
        Walk::write(weights.remainders() + offset, n,
                    [&](int i) { return remainder_half(values[i]); });
      } else {
        Walk::put(weights.masters() + offset, n, values);
      }
    });
  }
};

struct StartState {
  static constexpr const char* label = "FuseStep::Optimizer::start_state";
  std::int64_t scope;  ///< a StartScope

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    Progress& progress = tables.progress[chunk.tensor];
    unsigned arrays = progress.following;
    if (static_cast<StartScope>(scope) == StartScope::averages)
      arrays = bit_of(TensorArray::average);
    if (static_cast<StartScope>(scope) == StartScope::before_update) {
      if (!progress.updates) return;
      arrays = progress.starting;
      if (progress.steps == 1 && tensor.master == Master::stochastic_rounding &&
          tensor.counts_in_norms) {
        add_digest(walk, tables.visible_weights(chunk), chunk, tensor.placement,
                   &progress.noise_key);
      }
    }
    for (int k = 0; arrays != 0 && k <= static_cast<int>(TensorArray::average); ++k) {
      void* array = tensor.arrays[k];
      if (array == nullptr || !has_bit(arrays, k)) continue;
      tables.weights(chunk).copy_to(walk, chunk.count, tables.part_of<Real>(array, chunk));
    }
  }
};

struct SwapAverages {
  static constexpr const char* label = "FuseStep::Optimizer::swap_averages";
  std::int64_t swaps_in;

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    const TensorRecord& tensor = tables.tensors[chunk.tensor];
    if (tensor[TensorArray::average] == nullptr) return;
    const Weights weights = tables.weights(chunk);
    Real* average = tables.part_of<Real>(tensor[TensorArray::average], chunk);
    const bool would_round =
        is_16_bit_float(tensor.weight_type) && master_bytes(tensor.master) == 0;
    if (would_round && swaps_in == 0) return;

    walk.strips(chunk.count, [&](int offset, int n) {
      alignas(64) Real scratch[2][Walk::strip];
      const auto fetched = Walk::read(average + offset, n);
      Real* incoming = scratch[0];
      Walk::each(n, [&](int i) { incoming[i] = fetched[i]; });
      if (!would_round) Walk::put(average + offset, n, weights.load<Walk>(offset, n, scratch[1]));
      weights.store<Walk>(offset, n, incoming);
    });
  }
};

struct CopyWeightBits {
  static constexpr const char* label = "FuseStep::Optimizer::copy_weights";
  Span<std::byte* const> copies;
  std::int32_t with_masters;
  std::int32_t goes_back;

  template <class Real, class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void run(const Walk& walk, const Tables& tables,
                                       std::int64_t index) const {
    const Chunk chunk = tables.chunks[index];
    if (copies[chunk.tensor] == nullptr) return;
    const Weights weights = tables.weights(chunk);
    const auto copy = [&](const StridedNumbers& array, const Numbers& all_copies) {
      const StridedNumbers aside = all_copies.from(tables.place_in_shard(chunk));
      const StridedNumbers target = StridedNumbers::either(goes_back != 0, array, aside);
      const StridedNumbers source = StridedNumbers::either(goes_back != 0, aside, array);
      walk.strips(chunk.count, [&](int offset, int n) {
        if (size_of(array.type()) == 2)
          return copy_strip<Walk, std::uint16_t>(target, source, offset, n);
        copy_strip<Walk, Real>(target, source, offset, n);
      });
    };
    const Numbers of_weights{copies[chunk.tensor], weights.visible.type()};
    copy(weights.visible, of_weights);
    if (with_masters == 0 || master_bytes(weights.master) == 0) return;
    const Range owned = tables.tensors[chunk.tensor].owned;
    const std::int64_t padded =
        (owned.end - owned.begin + pack_elements - 1) / pack_elements * pack_elements;
    const DataType type = weights.master == Master::remainder ? DataType::int16 : DataType::float32;
    copy(Numbers{weights.master_data, type}, {of_weights.from(padded).data, type});
  }
};

}  // namespace

void launch_accumulate(const Device& device, const Tables& tables, std::int64_t chunks) {
  launch_over_chunks(device, tables, {.end = chunks}, Accumulate{});
}

void launch_rescale_reduced(const Device& device, const Tables& tables, std::int64_t chunks) {
  launch_over_chunks(device, tables, {.end = chunks}, RescaleReduced{});
}

void launch_measure(const Device& device, const Tables& tables, std::int64_t chunks,
                    bool own_gradients) {
  launch_over_chunks(device, tables, {.end = chunks}, Measure{own_gradients ? 1 : 0});
}

void launch_zero_gradients(const Device& device, const Tables& tables, Range chunks) {
  launch_over_chunks(device, tables, chunks, ZeroGradients{});
}

void launch_refresh_masters(const Device& device, const Tables& tables, Range chunks) {
  launch_walk(device, chunks.size(), RefreshMastersKernel{tables, chunks.begin},
              tables.chunks.data + chunks.begin);
}

void launch_follow_weights(const Device& device, const Tables& tables, Range chunks) {
  launch_walk(device, chunks.size(), FollowWeightsKernel{tables, chunks.begin},
              tables.chunks.data + chunks.begin);
}

void launch_start_state(const Device& device, const Tables& tables, Range chunks,
                        StartScope scope) {
  launch_over_chunks(device, tables, chunks, StartState{static_cast<std::int64_t>(scope)});
}

void launch_swap_averages(const Device& device, const Tables& tables, std::int64_t chunks,
                          bool swaps_in) {
  launch_over_chunks(device, tables, {.end = chunks}, SwapAverages{swaps_in ? 1 : 0});
}

void launch_copy_weight_bits(const Device& device, const Tables& tables, std::int64_t chunks,
                             Span<std::byte* const> copies, bool with_masters, bool goes_back) {
  launch_over_chunks(device, tables, {.end = chunks},
                     CopyWeightBits{copies, with_masters ? 1 : 0, goes_back ? 1 : 0});
}

}  // namespace fusestep::detail
