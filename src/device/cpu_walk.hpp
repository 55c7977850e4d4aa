// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"
#include "../formats/feeds.hpp"
#include "tuning.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

/// How one CPU thread goes over a chunk: in strips that stay in the first-level cache, with a
/// vectorised loop for each stage. So a format and a rule are compiled apart, not once per pair.
/// GpuWalk has the same members.
template <InstructionSet instruction_set>
struct CpuWalk {
  static constexpr bool is_one_thread = true;
  static constexpr bool is_avx2 = instruction_set == InstructionSet::avx2;
  static constexpr bool is_avx512 = instruction_set == InstructionSet::avx512;
  static constexpr int strip = is_avx512 ? longest_strip : 256;
  /// Consecutive elements that one thread, or a few together, hold at once.
  static constexpr int span = strip;
  /// Whether all threads of a group run every iteration of the loop over strips, so that they may
  /// safely wait for each other inside it.
  static constexpr bool moves_in_step = false;
  /// False for a walk that is only ever given chunks without an irregular Feed.
  static constexpr bool takes_irregular = true;
  static constexpr int ahead = is_avx512 ? 512 : 384;  // elements between a prefetch and their use
  static constexpr int far_ahead = 1024;               // the same for the second-level cache
  static constexpr int measured_ahead = 1536;          // where there is only one array to read
  static constexpr int bundles_ahead = 512;
  static constexpr int vector_bytes = is_avx512 ? 64 : is_avx2 ? 32 : 16;
  static constexpr bool has_float16 = is_avx2 || is_avx512;  ///< instructions that convert it
  /// An x86 without AVX2 is too rare to be worth compiling more loops than it needs.
  static constexpr bool is_tuned = vector_bytes > 16 || FUSESTEP_X86 == 0;
  /// A build for checking has them on every x86, since their 16-byte form is the one that Arm uses.
  static constexpr bool has_bundles = is_tuned || host_has_gpu_walk;
// A build that is only for checking saves compile time: it has one loop over bundles, instead of
// one for each common format.
#if defined(FUSESTEP_ONE_BUNDLE_LOOP) || !defined(__OPTIMIZE__)
  static constexpr bool has_fixed_bundle_formats = false;
#else
  static constexpr bool has_fixed_bundle_formats = is_tuned;
#endif

  using Compiled = CompiledFor<instruction_set>;

  int thread = 0;  ///< among those of the launch

  /// Asks for a cache line of each feed, for a loop that has come to element `index`.
  template <int count>
  KOKKOS_FORCEINLINE_FUNCTION static void prefetch_ahead(const Feeds<count>& feeds,
                                                         std::int64_t index) {
#if FUSESTEP_X86
    if (is_avx512 && prefers_second_level)
      return feeds.template prefetch_at<Cache::second_level>(index + far_ahead);
#endif
    feeds.template prefetch_at<Cache::first_level>(index + ahead);
  }

  /// Sums in double. Element i always goes to lane i % 16, whatever the vector width.
  class PartialSum {
   public:
    /// Pass `feed` if this sum is the only work on the strip at `offset`. The sum then prefetches
    /// from it.
    template <Sum what = Sum::of_squares, class Real>
    KOKKOS_FORCEINLINE_FUNCTION void add(const Real* values, int n, Feed feed = {},
                                         int offset = 0) {
      const void* next = feed.start == nullptr
                             ? nullptr
                             : beyond(feed.start, (offset + measured_ahead) * feed.element_bytes);
      add_lines<what>(values, n, [&](int line) {
        if (next != nullptr) prefetch(next, line * feed.element_bytes);
      });
    }

    KOKKOS_FORCEINLINE_FUNCTION double total() {
      for (int half = lanes / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; ++lane) lanes_[lane] += lanes_[lane + half];
      }
      return lanes_[0];
    }

   private:
    template <Sum what, class Real, class BeforeLine>
    FUSESTEP_FLAT_FUNCTION void add_lines(const Real* values, int n,
                                          const BeforeLine& before_line) {
      const auto add_to = [&](double* sums, int line, int length) {
        each(length, [&](int lane) {
          const double value = values[line + lane];
          // The square of a float is exact in double, so fusing changes no bit.
          constexpr bool fuses = is_avx512 && std::is_same_v<Real, float>;
          sums[lane] = what == Sum::of_terms ? sums[lane] + value
                       : fuses               ? Kokkos::fma(value, value, sums[lane])
                                             : sums[lane] + value * value;
        });
      };
      double sums[lanes] = {};  // only ever indexed by constants, so that it lives in registers
      each(lanes, [&](int lane) { sums[lane] = lanes_[lane]; });
      int line = 0;
      for (; line + lanes <= n; line += lanes) {
        before_line(line);
        add_to(sums, line, lanes);
      }
      each(lanes, [&](int lane) { lanes_[lane] = sums[lane]; });
      add_to(lanes_, line, n - line);
    }

    static constexpr int lanes = 16;
    double lanes_[lanes] = {};
  };

  /// The walk whose strips suit arrays of T.
  template <class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION CpuWalk of() const {
    return *this;
  }

  /// Calls `body(offset, n)` for strips that cover `count` elements.
  template <class Body>
  FUSESTEP_FLAT_FUNCTION void strips(int count, const Body& body) const {
    for (int offset = 0; offset < count; offset += strip) {
      body(offset, count - offset < strip ? count - offset : strip);
    }
  }

  /// Calls `body(walk, offset, n)` for each strip. The body may touch only `feeds`, and must use
  /// the walk that it is given, which on a GPU may know the strip to be whole and aligned.
  template <int arrays, class Body>
  FUSESTEP_FLAT_FUNCTION void strips(int count, const Feeds<arrays>& /*feeds*/,
                                     const Body& body) const {
    for (int offset = 0; offset < count; offset += strip) {
      body(*this, offset, count - offset < strip ? count - offset : strip);
    }
  }

  /// Calls `body(walk, offset, n, squares)` for each strip, where `squares` is an array of `sums`
  /// accumulators. Their totals go to `totals`.
  template <int sums, int arrays, class Body>
  FUSESTEP_FLAT_FUNCTION void sum_strips(int count, const Feeds<arrays>& /*feeds*/, double* totals,
                                         const Body& body) const {
    PartialSum squares[sums];
    // Not through `strips`: Clang would leave `body` out of line behind a second lambda.
    for (int offset = 0; offset < count; offset += strip) {
      body(*this, offset, count - offset < strip ? count - offset : strip, squares);
    }
    for (int k = 0; k < sums; ++k) totals[k] = squares[k].total();
  }

  /// Calls `finish` once with the sum of `term(i)` for i below `count`.
  template <class Term, class Finish>
  FUSESTEP_FLAT_FUNCTION void add_up(std::int64_t count, const Term& term,
                                     const Finish& finish) const {
    decltype(term(0)) sum{};
    for (std::int64_t i = 0; i < count; ++i) sum += term(i);
    finish(sum);
  }

  /// Calls `body(offset, n, total)` for each strip, and returns the total to all threads. Its `+=`
  /// must be exactly associative. Each thread gets the same strips in every call.
  template <class Total, class Body>
  FUSESTEP_FLAT_FUNCTION Total fold(int count, const Body& body) const {
    Total total{};
    for (int offset = 0; offset < count; offset += strip) {
      body(offset, count - offset < strip ? count - offset : strip, total);
    }
    return total;
  }

  /// Calls `body()` on one of the threads.
  template <class Body>
  FUSESTEP_FLAT_FUNCTION void once(const Body& body) const {
    body();
  }

  // These change a number that belongs to `thread`.

  KOKKOS_FORCEINLINE_FUNCTION static void add_to(std::int64_t& sum, std::int64_t term) {
    sum += term;
  }
  KOKKOS_FORCEINLINE_FUNCTION static void raise_to(std::int64_t& largest, std::int64_t value) {
    largest = Kokkos::max(largest, value);
  }

  /// As `each`, for calls that add to integers. It covers exactly `n` elements.
  template <class Body>
  FUSESTEP_FLAT_FUNCTION static void each_into_total(int n, const Body& body) {
    for (int i = 0; i < n; ++i) body(i);
  }

  /// The same for the loop that takes most of the time of the strip at `offset`, which prefetches
  /// arrays of T.
  template <class T, int count, class Body>
  FUSESTEP_FLAT_FUNCTION static void each_into_total(int n, const Feeds<count>& feeds, int offset,
                                                     const Body& body) {
    constexpr int run = 128;  // each ends by adding up its vectors' lanes
    for (int start = 0; start < n; start += run) {
      for (int i = 0; i < run; i += 64 / sizeof(T)) prefetch_ahead(feeds, offset + start + i);
      each_into_total(Kokkos::min(run + 0, n - start), [&](int i) { body(start + i); });
    }
  }

  /// Calls `body(i)` for each element of a strip. The calls must be independent.
  template <class Body>
  FUSESTEP_FLAT_FUNCTION static void each(int n, const Body& body) {
    FUSESTEP_VECTORISE
    for (int i = 0; i < n; ++i) body(i);
  }

  /// As `each`, for a short loop of fixed length that fills only a few vectors.
  template <int n, class Body>
  FUSESTEP_FLAT_FUNCTION static void each_of(const Body& body) {
    FUSESTEP_VECTORISE_SHORT
    for (int i = 0; i < n; ++i) body(i);
  }

  /// As `each`, for the loop that takes most of the time of the strip at `offset`. After each cache
  /// line's worth of elements it prefetches a line of every feed, since a burst of prefetches
  /// would stall. `Real` is the widest type among the feeds.
  template <class Real = float, int count, class Body>
  FUSESTEP_FLAT_FUNCTION static void each(int n, const Feeds<count>& feeds, int offset,
                                          const Body& body) {
    constexpr int line_length = 64 / sizeof(Real);
    int line = 0;
    for (; line + line_length <= n; line += line_length) {
      prefetch_ahead(feeds, offset + line);
      FUSESTEP_VECTORISE_SHORT
      for (int i = 0; i < line_length; ++i) body(line + i);
    }
    each(n - line, [&](int i) { body(line + i); });
  }

  /// An indexable strip, as `read` returns it. A GPU holds it in registers; a CPU holds only its
  /// address.
  template <class T>
  using Pack = T*;

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* read(T* source, int /*n*/) {
    return source;
  }

  /// Reinterprets a Pack as one of another type, so that a strip can be read before the code
  /// branches on its type.
  template <class T, class Other>
  KOKKOS_FORCEINLINE_FUNCTION static T* as(Other* pack) {
    return reinterpret_cast<T*>(pack);
  }

  template <class T, class Value>
  FUSESTEP_FLAT_FUNCTION static void write(T* target, int n, const Value& value) {
    each(n, [&](int i) { target[i] = value(i); });
  }

  /// Returns a Pack's elements, to read and change. They may be a copy, so changes are only sure to
  /// reach the array after `put`.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* borrow(T* pack, T* /*scratch*/) {
    return pack;
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static void put(T* target, int n, const T* values) {
    if (target != values) write(target, n, [&](int i) { return values[i]; });
  }
};

/// A CPU's walk that is given specialised loops.
template <class Walk>
concept IsTuned = Walk::is_tuned;

/// For conversions in host code outside kernels.
using HostWalk = CpuWalk<InstructionSet::baseline>;

}  // namespace fusestep::detail
