// SPDX-License-Identifier: Apache-2.0
#include "device/cpu_walk.hpp"
#include "kernels/average.hpp"
#include "kernels/chunk_weights.hpp"
#include "kernels/zero_gradient.hpp"

#include <type_traits>

#if !FUSESTEP_DEVICE_PASS

namespace fusestep::detail {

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
const Real* SharedStages<Walk, Real>::without_frozen(const CellLimits& limits,
                                                     const Real* gradients, std::int64_t index,
                                                     int n, Real* result) {
  Walk::Compiled::run([&, gradients, index, n, result] {
    limits.without_frozen<Walk>(gradients, index, n, result);
  });
  return result;
}

template <class Walk, class Real>
Real* SharedStages<Walk, Real>::load_weights(ChunkWeights<Real> chunk, int offset, int n,
                                             Real* scratch) {
  Real* values = scratch;
  Walk::Compiled::run([&, offset, n, scratch] {
    Real* const stored = chunk.weights.template load<Walk>(offset, n, scratch);
    // Limits for each cell read the old weights again, so the rule then gets a copy.
    if (chunk.limits != nullptr) return Walk::put(scratch, n, stored);
    values = stored;
  });
  return values;
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::store_weights(ChunkWeights<Real> chunk, int offset, int n,
                                             Real* values) {
  Walk::Compiled::run([&, offset, n, values] {
    const ChunkWeights<Real> own = chunk;  // a copy, which no store can alias
    own.template limit_and_store<Walk>(offset, n, values);
  });
}

template <class Walk, class Real>
void SharedStages<Walk, Real>::load_limits(ChunkWeights<Real> chunk, int offset, int n,
                                           LimitStrips<Walk, Real>& strips) {
  Walk::Compiled::run([&, offset, n] {
    const ChunkWeights<Real> own = chunk;
    own.template list_limits<Walk>(offset, n, strips);
  });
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
      const auto [numbers, coded, code_noise, is_random] = moment;
      if (numbers.type == DataType::int8) {
        return coded.encode<Walk>(offset, n, values, CodedMoment::noise_at(code_noise, offset));
      }
      if (is_random) {
        alignas(64) std::uint32_t nudges[Walk::strip];
        noise.draw_for_moments<Walk>(offset, n, nudges);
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
  Walk::Compiled::run([&] { write_zero_gradient<Real>(Walk{}, tables, index); });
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
