// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../formats/coded_moments.hpp"
#include "tables.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

// The parts of a chunk's update that are the same for every rule.

namespace fusestep::detail {

/// Raises tiny positive values to the least fp16 number. Squares underflow first, and dividing a
/// non-zero first moment by a second moment of 0 would make a huge step.
template <class Walk, class Real>
KOKKOS_FORCEINLINE_FUNCTION void raise_to_least_half(int n, Real* values) {
  constexpr auto least = Real(0x1p-24);
  Walk::each(n, [&](int i) { values[i] = values[i] > 0 && values[i] < least ? least : values[i]; });
}

/// Rounds a strip of a moment to bf16 at random, and leaves the rounded numbers in `values` too.
template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void store_at_random(std::uint16_t* target, int n, float* values,
                                                 const std::uint32_t* nudges) {
  Walk::write(target, n, [&](int i) {
    const std::uint16_t rounded = upper_half(values[i], nudges[i]);
    values[i] = widen_bfloat16(rounded);
    return rounded;
  });
}

/// Room for the limits of each cell of a strip.
template <class Walk, class Real>
struct LimitStrips {
  alignas(64) Real factors[Walk::strip];
  alignas(64) Real lower[Walk::strip];
  alignas(64) Real upper[Walk::strip];

  KOKKOS_FORCEINLINE_FUNCTION operator StripLimits<Real>() const { return {factors, lower, upper}; }
};

/// A chunk's weights, and all that decides what is stored in them.
template <class Real>
struct ChunkWeights {
  Weights weights;
  Noise noise{};
  const CellLimits* limits = nullptr;
  std::int64_t first = 0;  ///< the chunk's first element
  Real lower_bound = 0;
  Real upper_bound = 0;
  bool is_bounded = false;

  /// Applies the group's bounds first. NaN passes through.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void bound_and_store(int offset, int n, Real* values) const {
    if (is_bounded) Walk::each(n, [&](int i) { values[i] = within_group_bounds(values[i]); });
    weights.store_update<Walk>(offset, n, values, noise);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real within_group_bounds(Real value) const {
    const Real raised = value < lower_bound ? lower_bound : value;
    return raised > upper_bound ? upper_bound : raised;
  }

  KOKKOS_FORCEINLINE_FUNCTION void give_group_limits(FullCell<Real>& cell) const {
    cell.step_factor = 1;
    cell.lower_bound = lower_bound;
    cell.upper_bound = upper_bound;
  }

  /// Whether a CPU needs `list_limits`. Without the group's bounds, the caller's arrays serve as
  /// they are.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION bool copies_limits(bool with_bounds) const {
    return with_bounds && is_bounded;
  }

  /// A cell's bounds apply after its group's, and so move those. A pass that does not write the
  /// weights needs only the factors.
  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void list_limits(int offset, int n, LimitStrips<Walk, Real>& strips,
                                               bool with_bounds = true) const {
    alignas(64) Real scratch[2][Walk::strip];
    Real* const own_lower = scratch[1];
    Walk::each(n, [&](int i) {
      strips.factors[i] = 1;
      strips.lower[i] = lower_bound;
      strips.upper[i] = upper_bound;
      own_lower[i] = -Kokkos::Experimental::infinity_v<Real>;
    });
    if (limits == nullptr) return;
    if (limits->step_factor.exists()) {
      const Real* factors = limits->factors<Walk>(first + offset, n, scratch[0]);
      Walk::each(n, [&](int i) { strips.factors[i] = factors[i]; });
    }
    if (!with_bounds) return;
    // Unrolled, this loop would make a GPU hold both arrays' strides in registers.
    FUSESTEP_NO_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (!limits->bounds[k].exists()) continue;
      const Real* bound = limits->bounds[k].template load<Walk>(first + offset, n, scratch[0]);
      Walk::each(n, [&](int i) {
        const auto moved = [&](Real end) {
          return (k == 0 ? end < bound[i] : end > bound[i]) ? bound[i] : end;
        };
        strips.lower[i] = moved(strips.lower[i]);
        strips.upper[i] = moved(strips.upper[i]);
        own_lower[i] = k == 0 ? bound[i] : own_lower[i];
      });
      if (k == 1)
        limits->report_crossed<Walk>(StripLimits<Real>{strips.factors, own_lower, bound}, n);
    }
  }
};

/// A moment that is not stored as floats.
struct NarrowMoment {
  Numbers numbers;  ///< from the chunk's start
  CodedMoment coded;
  bool is_random;  ///< bf16 numbers are rounded at random
};

/// What a CPU does with a strip, unless its arrays are dense and need no conversion or limit. These
/// are compiled once for each instruction set, in shared_stages.cpp. Inlined into a rule's kernels,
/// they would be most of its code. They take copies, so that the caller's can stay in registers.
template <class Walk, class Real>
struct SharedStages {
  /// Returns the numbers times `factor`, or zeros if there are none.
  static const Real* load(StridedNumbers array, Real factor, int offset, int n, Real* scratch);
  static Real* load_weights(ChunkWeights<Real> chunk, int offset, int n, Real* scratch);
  static void store_weights(ChunkWeights<Real> chunk, int offset, int n, Real* values);
  static StripLimits<Real> load_limits(ChunkWeights<Real> chunk, bool with_bounds, int offset,
                                       int n, LimitStrips<Walk, Real>& strips);
  static void report_crossed(const CellLimits& limits, StripLimits<Real> strip, int n);
  static void load_moment(NarrowMoment moment, int offset, int n, Real* values);
  static void store_moment(NarrowMoment moment, Noise noise, int offset, int n, Real* values);

  // These take a whole chunk.
  static void update_average(Tables tables, std::int64_t index);
  static void zero_gradient(Tables tables, std::int64_t index);
};

/// Whether this walk calls SharedStages. A GPU's compiler also reads a CPU's kernels, and may not.
template <class Walk>
inline constexpr bool shares_stages = Walk::is_one_thread && FUSESTEP_DEVICE_PASS == 0;

}  // namespace fusestep::detail
