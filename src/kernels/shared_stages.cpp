// SPDX-License-Identifier: Apache-2.0
#include "device/cpu_walk.hpp"
#include "kernels/average.hpp"
#include "kernels/chunk_weights.hpp"
#include "kernels/zero_gradient.hpp"

#include <array>
#include <type_traits>

#if !FUSESTEP_DEVICE_PASS

namespace fusestep::detail {
namespace {

template <class Real>
constexpr std::array<Real, longest_strip> strip_of(Real value) {
  std::array<Real, longest_strip> strip{};
  strip.fill(value);
  return strip;
}

}  // namespace

template <class Walk, class Real>
const Real* SharedStages<Walk, Real>::load(StridedNumbers array, Real factor, int offset, int n,
                                           Real* scratch) {
  const Real* values = scratch;
  Walk::Compiled::run([&] {
    const auto fetched = array.fetch_or_zero<Walk, Real>(offset, n);
    const Real* stored = values = array.widen_or_zero<Walk>(fetched, offset, n, scratch);
    if (factor == 1 || !array.exists()) return;
    Walk::each(n, [=](int i) { scratch[i] = stored[i] * factor; });
    values = scratch;
  });
  return values;
}

template <class Walk, class Real>
Real* SharedStages<Walk, Real>::load_weights(ChunkWeights<Real> chunk, int offset, int n,
                                             Real* scratch) {
  Real* values = scratch;
  Walk::Compiled::run(
      [&, offset, n, scratch] { values = chunk.weights.template load<Walk>(offset, n, scratch); });
  return values;
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::store_weights(ChunkWeights<Real> chunk, int offset, int n,
                                             Real* values) {
  Walk::Compiled::run([&, offset, n, values] {
    const ChunkWeights<Real> own = chunk;  // a copy, which no store can alias
    own.template bound_and_store<Walk>(offset, n, values);
  });
}

template <class Walk, class Real>
StripLimits<Real> SharedStages<Walk, Real>::load_limits(ChunkWeights<Real> chunk, bool with_bounds,
                                                        int offset, int n,
                                                        LimitStrips<Walk, Real>& strips) {
  constexpr Real infinity = Kokkos::Experimental::infinity_v<Real>;
  static constexpr auto ones = strip_of<Real>(1);
  static constexpr auto lowest = strip_of(-infinity);
  static constexpr auto highest = strip_of(infinity);
  StripLimits<Real> found{ones.data(), lowest.data(), highest.data()};
  Walk::Compiled::run([&, offset, n] {
    const ChunkWeights<Real> own = chunk;
    if (own.copies_limits(with_bounds)) {
      own.template list_limits<Walk>(offset, n, strips);
      found = strips;
      return;
    }
    const CellLimits& limits = *own.limits;
    const std::int64_t index = own.first + offset;
    if (limits.step_factor.exists()) found.factors = limits.factors<Walk>(index, n, strips.factors);
    if (!with_bounds) return;
    if (limits.bounds[0].exists())
      found.lower = limits.bounds[0].load<Walk>(index, n, strips.lower);
    if (limits.bounds[1].exists())
      found.upper = limits.bounds[1].load<Walk>(index, n, strips.upper);
  });
  return found;
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::report_crossed(const CellLimits& limits, StripLimits<Real> strip,
                                              int n) {
  Walk::Compiled::run([&, strip, n] { limits.report_crossed<Walk>(strip, n); });
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::load_moment([[maybe_unused]] NarrowMoment moment,
                                           [[maybe_unused]] int offset, [[maybe_unused]] int n,
                                           [[maybe_unused]] Real* values) {
  if constexpr (std::is_same_v<Real, float>) {
    Walk::Compiled::run([=] {
      if (moment.numbers.type == DataType::int8)
        return moment.coded.decode<Walk>(offset, n, values);
      detail::load<Walk>(moment.numbers, offset, n, values);
    });
  }
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::store_moment([[maybe_unused]] NarrowMoment moment,
                                            [[maybe_unused]] Noise noise,
                                            [[maybe_unused]] int offset, [[maybe_unused]] int n,
                                            [[maybe_unused]] Real* values) {
  if constexpr (std::is_same_v<Real, float>) {
    Walk::Compiled::run([=] {
      const auto [numbers, coded, is_random] = moment;
      if (is_random || numbers.type == DataType::int8) {
        alignas(64) std::uint32_t nudges[Walk::strip];
        noise.draw_for_moments<Walk>(offset, n, nudges);
        if (!is_random) return coded.encode<Walk>(offset, n, values, nudges);
        return store_at_random<Walk>(numbers.at<std::uint16_t>(offset), n, values, nudges);
      }
      if (!coded.is_signed && numbers.type == DataType::float16)
        raise_to_least_half<Walk>(n, values);
      store<Walk>(numbers, offset, n, values);
    });
  }
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::update_average(Tables tables, std::int64_t index) {
  Walk::Compiled::run([&] { move_average<Real>(Walk{}, tables, index); });
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::zero_gradient(Tables tables, std::int64_t index) {
  const Chunk chunk = tables.chunks[index];
  const auto zero = [&](const StridedNumbers& gradient) {
    Walk::Compiled::run([&] { write_zeros<Real>(Walk{}, gradient, chunk.count); });
  };
  const BindingRecord& binding = tables.bindings[chunk.tensor];
  if (binding.gradient_strides == nullptr || binding.gradient_strides->crossed_axis() == 0)
    return zero(tables.bound_gradient(chunk));
  const Strides sorted = binding.gradient_strides->in_memory_order();
  const Numbers origin{binding.gradient, tables.tensors[chunk.tensor].gradient_type};
  zero(StridedNumbers(origin, sorted.is_dense() ? nullptr : &sorted).from(chunk.begin));
}

template struct SharedStages<CpuWalk<InstructionSet::baseline>, float>;
template struct SharedStages<CpuWalk<InstructionSet::baseline>, double>;
#if FUSESTEP_X86
template struct SharedStages<CpuWalk<InstructionSet::avx2>, float>;
template struct SharedStages<CpuWalk<InstructionSet::avx2>, double>;
template struct SharedStages<CpuWalk<InstructionSet::avx512>, float>;
template struct SharedStages<CpuWalk<InstructionSet::avx512>, double>;
#endif

}  // namespace fusestep::detail

#endif
