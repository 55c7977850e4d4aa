// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/streams.hpp"
#include "device/tuning.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__CUDA_ARCH__) && \
    !defined(__HIP_DEVICE_COMPILE__)
#define FUSESTEP_X86 1
#include <immintrin.h>
#else
#define FUSESTEP_X86 0
#endif

namespace fusestep::detail {

#if FUSESTEP_X86
// Compilers do not vectorise fp16 conversions by themselves. Both return how many they did.

__attribute__((target("avx2,f16c"))) inline int widen_by_eights(const std::uint16_t* source, int n,
                                                                float* values) {
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i));
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(bits));
  }
  return i;
}

__attribute__((target("avx2,f16c"))) inline int narrow_by_eights(std::uint16_t* target, int n,
                                                                 const float* values) {
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i bits = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target + i), bits);
  }
  return i;
}

/// Nor do they find the instruction that searches a vector, which looks for the least.
__attribute__((target("avx2"))) inline int largest_of_16(const std::int16_t* values,
                                                         std::int16_t mask) {
  const auto* halves = reinterpret_cast<const __m128i*>(values);
  const __m128i masks = _mm_set1_epi16(mask);
  const __m128i flipped = _mm_min_epu16(_mm_andnot_si128(_mm_loadu_si128(halves), masks),
                                        _mm_andnot_si128(_mm_loadu_si128(halves + 1), masks));
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(flipped)) & mask;
}
#endif

/// How one CPU thread goes over a chunk: in strips that stay in the first-level cache, with a
/// vectorised loop for each stage. So a format and a rule are compiled apart, not once per pair.
/// GpuWalk has the same members.
template <InstructionSet instruction_set>
struct CpuWalk {
  static constexpr bool is_one_thread = true;
  static constexpr int strip = 128;
  static constexpr int ahead = 384;  // elements between a prefetch and their use
  static constexpr int row_length = 16;   // floats in a cache line

  /// Sums squares in double. Element i always goes to lane i % 16, whatever the vector width.
  class Squares {
   public:
    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION void add(const Real* values, int n) {
      add_rows(values, n, [](int /*row*/) {});
    }

    /// Where the sum is all the work on the strip at `offset`.
    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION void add(const Real* values, int n, const Streams<1>& stream,
                                         int offset) {
      add_rows(values, n, [&](int row) { stream.prefetch(offset + row + 4 * ahead); });
    }

    KOKKOS_FORCEINLINE_FUNCTION double total() {
      for (int half = lanes / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; ++lane) lanes_[lane] += lanes_[lane + half];
      }
      return lanes_[0];
    }

   private:
    template <class Real, class BeforeRow>
    KOKKOS_FORCEINLINE_FUNCTION void add_rows(const Real* values, int n,
                                              const BeforeRow& before_row) {
      const auto add_to = [&](double* sums, int row, int length) {
        each(length, [&](int lane) {
          const double value = values[row + lane];
          sums[lane] += value * value;
        });
      };
      double sums[lanes];  // only ever indexed by constants, so that it lives in registers
      each(lanes, [&](int lane) { sums[lane] = lanes_[lane]; });
      int row = 0;
      for (; row + lanes <= n; row += lanes) {
        before_row(row);
        add_to(sums, row, lanes);
      }
      each(lanes, [&](int lane) { lanes_[lane] = sums[lane]; });
      add_to(lanes_, row, n - row);
    }

    static constexpr int lanes = 16;
    double lanes_[lanes] = {};
  };

  /// Calls `body(offset, n)` for strips that cover `count` elements.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void strips(int count, const Body& body) const {
    for (int offset = 0; offset < count; offset += strip) {
      body(offset, count - offset < strip ? count - offset : strip);
    }
  }

  /// The same with `body(offset, n, squares)`; the totals of the `sums` Squares go to `totals`.
  template <int sums, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void sum_strips(int count, double* totals, const Body& body) const {
    Squares squares[sums];
    strips(count, [&](int offset, int n) { body(offset, n, squares); });
    for (int k = 0; k < sums; ++k) totals[k] = squares[k].total();
  }

  /// Calls `finish` once with the sum of `term(i)` for i below `count`.
  template <class Term, class Finish>
  KOKKOS_FORCEINLINE_FUNCTION void add_up(std::int64_t count, const Term& term,
                                          const Finish& finish) const {
    decltype(term(0)) sum{};
    for (std::int64_t i = 0; i < count; ++i) sum += term(i);
    finish(sum);
  }

  /// Calls `body(i)` for each element of a strip. The calls must be independent.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int n, const Body& body) {
#if !defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
#pragma omp simd
#endif
    for (int i = 0; i < n; ++i) body(i);
  }

  /// As `each`, for the loop that takes most of the time of the strip at `offset`. Between its rows
  /// it asks for a cache line of every stream: an even trickle, as a burst would stall.
  template <int count, class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int n, const Streams<count>& streams, int offset,
                                               const Body& body) {
    int row = 0;
    for (; row + row_length <= n; row += row_length) {
      streams.prefetch(offset + row + ahead);
      each(row_length, [&](int i) { body(row + i); });
    }
    each(n - row, [&](int i) { body(row + i); });
  }

  /// The largest of `count` values, each masked so that it is not negative.
  template <int count>
  KOKKOS_FORCEINLINE_FUNCTION static int largest(const std::int16_t* values, std::int16_t mask) {
#if FUSESTEP_X86
    if constexpr (instruction_set != InstructionSet::baseline && count == 16) {
      return largest_of_16(values, mask);
    }
#endif
    int most = 0;
    for (int i = 0; i < count; ++i) most = Kokkos::max(most, values[i] & mask);
    return most;
  }

  /// Something to index for the strip's elements.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static const T* read(const T* source, int /*n*/) {
    return source;
  }

  template <class T, class Value>
  KOKKOS_FORCEINLINE_FUNCTION static void write(T* target, int n, const Value& value) {
    each(n, [&](int i) { target[i] = value(i); });
  }

  /// The strip's elements, to read and change. Changes are certain only after `put`.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* borrow(T* source, int /*n*/, T* /*scratch*/) {
    return source;
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static void put(T* target, int n, const T* values) {
    if (target != values) write(target, n, [&](int i) { return values[i]; });
  }

  KOKKOS_FORCEINLINE_FUNCTION static void read_float16(const std::uint16_t* source, int n,
                                                       float* values) {
#if FUSESTEP_X86
    if constexpr (instruction_set != InstructionSet::baseline) {
      for (int i = widen_by_eights(source, n, values); i < n; ++i) {
        values[i] = widen_float16(source[i]);
      }
      return;
    }
#endif
    each(n, [&](int i) { values[i] = widen_float16(source[i]); });
  }

  KOKKOS_FORCEINLINE_FUNCTION static void write_float16(std::uint16_t* target, int n,
                                                        const float* values) {
#if FUSESTEP_X86
    if constexpr (instruction_set != InstructionSet::baseline) {
      for (int i = narrow_by_eights(target, n, values); i < n; ++i) {
        target[i] = round_to_float16(values[i]);
      }
      return;
    }
#endif
    each(n, [&](int i) { target[i] = round_to_float16(values[i]); });
  }
};

/// For conversions in host code outside kernels.
using HostWalk = CpuWalk<InstructionSet::baseline>;

}  // namespace fusestep::detail
