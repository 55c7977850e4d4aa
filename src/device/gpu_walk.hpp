// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"
#include "../formats/feeds.hpp"

#include <fusestep/rule_declaration.hpp>

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace fusestep::detail {

/// A chunk is dealt to this many lanes whatever the team's size, which keeps its sums the same.
inline constexpr int gpu_lanes = 256;
inline constexpr std::size_t gpu_scratch_bytes = sizeof(double) * 2 * gpu_lanes;
/// The most that a GPU thread moves in one instruction.
inline constexpr int gpu_access_bytes = 16;

/// A Kokkos reducer for any type with `+=` that starts from `{}`.
template <class Value>
struct AddReducer {
  using reducer = AddReducer;
  using value_type = Value;
  using result_view_type = Kokkos::View<Value, Kokkos::HostSpace, Kokkos::MemoryUnmanaged>;

  Value* result;

  KOKKOS_INLINE_FUNCTION void join(Value& sum, const Value& term) const { sum += term; }
  KOKKOS_INLINE_FUNCTION void init(Value& sum) const { sum = Value{}; }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION Value& reference() const { return *result; }
  [[nodiscard]] KOKKOS_INLINE_FUNCTION result_view_type view() const {
    return result_view_type(result);
  }
};

/// `length` numbers in registers, still packed in the words that were loaded. A narrow number is
/// only extracted when it is used, because extracting it waits for the load.
template <class T, int length>
struct GpuPack {
  using Word = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  static constexpr int word_bytes = sizeof(Word);
  static constexpr int per_word = word_bytes / sizeof(T);
  static constexpr int word_count = (length + per_word - 1) / per_word;
  static constexpr int bytes = word_count * word_bytes;
  static constexpr int alignment = bytes < gpu_access_bytes ? bytes : gpu_access_bytes;

  alignas(alignment) Word words[word_count];

  KOKKOS_FORCEINLINE_FUNCTION T operator[](int i) const {
    if constexpr (per_word == 1) {
      return Kokkos::bit_cast<T>(words[i]);
    } else {
      return static_cast<T>(words[i / per_word] >> shift_of(i));
    }
  }

  /// The element must still be zero, since narrow numbers are ORed into their word.
  KOKKOS_FORCEINLINE_FUNCTION void set(int i, T value) {
    if constexpr (per_word == 1) {
      words[i] = Kokkos::bit_cast<Word>(value);
    } else {
      words[i / per_word] |= Word{static_cast<std::make_unsigned_t<T>>(value)} << shift_of(i);
    }
  }

 private:
  KOKKOS_FORCEINLINE_FUNCTION static unsigned shift_of(int i) {
    return static_cast<unsigned>(i % per_word * 8 * sizeof(T));
  }
};

/// Sums a GPU thread's terms in double.
template <int strip>
class GpuPartialSum {
 public:
  template <Sum what = Sum::of_squares, class Real>
  KOKKOS_FORCEINLINE_FUNCTION void add(const Real* values, int n, Feed /*feed*/ = {},
                                       int /*offset*/ = 0) {
    FUSESTEP_UNROLL
    for (int i = 0; i < strip; ++i) {
      const double value = i < n ? values[i] : Real(0);
      sum_ += what == Sum::of_terms ? value : value * value;
    }
  }
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION double total() const { return sum_; }

 private:
  double sum_ = 0;
};

/// The Feeds that a kernel is compiled for. One that took both kinds would need more registers
/// than its loop over aligned strips can spare.
enum class FeedKinds : std::uint8_t {
  any,
  regular,   ///< none is irregular
  irregular  ///< any may be, and there is no loop over aligned strips
};

/// How a team goes over a chunk. A strip is 16 bytes of the widest array, in one thread's
/// registers, and neighbouring threads take neighbouring strips. CpuWalk describes the members.
///
/// With `sharing` above 1, that many vector lanes hold a span between them and can exchange values.
/// They then all run every iteration, so a strip past the chunk's end has an `n` of 0 or less.
template <class Team, int strip_length, int sharing = 1, FeedKinds kinds = FeedKinds::any,
          bool is_aligned = false>
class GpuWalk {
 public:
  static constexpr bool is_one_thread = false;
  static constexpr bool has_float16 = false;
  static constexpr bool is_avx512 = false;
  static constexpr int strip = strip_length;
  static constexpr int span = strip * sharing;
  static constexpr bool moves_in_step = is_aligned || sharing > 1;
  static constexpr bool takes_irregular = !is_aligned && kinds != FeedKinds::regular;
  static constexpr int thread = 0;  ///< all share one total, and change it atomically
  using PartialSum = GpuPartialSum<strip>;

  KOKKOS_FORCEINLINE_FUNCTION explicit GpuWalk(const Team& team) : team_(team) {}

  template <class T>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION GpuWalk<Team, gpu_access_bytes / sizeof(T)> of() const {
    return GpuWalk<Team, gpu_access_bytes / sizeof(T)>(team_);
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void strips(int count, const Body& body) const {
    share(gpu_lanes, [&](int lane) { strips_of_lane(lane, 0, count, body); });
  }

  template <int arrays, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void strips(int count, const Feeds<arrays>& feeds,
                                          const Body& body) const {
    const int aligned = aligned_part(count, feeds);
    share(gpu_lanes, [&](int lane) { aligned_strips_first(lane, aligned, count, body); });
  }

  template <int sums, int arrays, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void sum_strips(int count, const Feeds<arrays>& feeds, double* totals,
                                              const Body& body) const {
    const int aligned = aligned_part(count, feeds);
    sum_lanes<sums>(totals, [&](int lane, PartialSum* squares) {
      aligned_strips_first(lane, aligned, count, [&](const auto& walk, int offset, int n) {
        body(walk, offset, n, squares);
      });
    });
  }

  /// Sums the squares of one array, with the bits of `sum_strips`. One load in flight for each
  /// thread cannot keep the memory busy, so a thread fetches several strips before it adds any.
  template <class Real, class Array>
  KOKKOS_FORCEINLINE_FUNCTION void sum_squares(const Array& array, int count, double* total) const {
    using Aligned = GpuWalk<Team, strip, sharing, kinds, true>;
    constexpr int depth = 4;
    constexpr int stride = depth * turn;
    const int deep = aligned_part(count, Feeds<1>{{array.feed()}}) / stride * stride;
    sum_lanes<1>(total, [&](int lane, PartialSum* squares) {
      alignas(64) Real scratch[strip];
      FUSESTEP_NO_UNROLL
      for (int start = lane * strip; start < deep; start += stride) {
        Pack<Real> fetched[depth];
        FUSESTEP_UNROLL
        for (int k = 0; k < depth; ++k) {
          fetched[k] = array.template fetch<Aligned, Real>(start + k * turn, strip);
        }
        // Or nvcc would move each load down to its first use.
        if constexpr (FUSESTEP_DEVICE_PASS && backend::kind == backend::Kind::cuda) {
          asm volatile("" ::: "memory");
        }
        FUSESTEP_UNROLL
        for (int k = 0; k < depth; ++k) {
          squares->add(array.template widen<Aligned>(fetched[k], start + k * turn, strip, scratch),
                       strip);
        }
      }
      strips_of_lane(lane, deep, count, [&](int offset, int n) {
        squares->add(array.template load<GpuWalk>(offset, n, scratch), n);
      });
    });
  }

  template <class Term, class Finish>
  KOKKOS_FORCEINLINE_FUNCTION void add_up(std::int64_t count, const Term& term,
                                          const Finish& finish) const {
    using Total = decltype(term(0));
    Total sum{};
    Kokkos::parallel_reduce(
        Kokkos::TeamThreadRange(team_, count),
        [&](std::int64_t i, Total& partial) { partial += term(i); }, AddReducer<Total>{&sum});
    Kokkos::single(Kokkos::PerTeam(team_), [&] { finish(sum); });
  }

  template <class Total, class Body>
  KOKKOS_FORCEINLINE_FUNCTION Total fold(int count, const Body& body) const {
    Total total{};
    Kokkos::parallel_reduce(
        Kokkos::TeamThreadRange(team_, gpu_lanes),
        [&](int lane, Total& partial) {
          strips_of_lane(lane, 0, count, [&](int offset, int n) { body(offset, n, partial); });
        },
        AddReducer<Total>{&total});
    return total;
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void once(const Body& body) const {
    Kokkos::single(Kokkos::PerTeam(team_), body);
  }

  KOKKOS_FORCEINLINE_FUNCTION static void add_to(std::int64_t& sum, std::int64_t term) {
    Kokkos::atomic_add(&sum, term);
  }
  KOKKOS_FORCEINLINE_FUNCTION static void raise_to(std::int64_t& largest, std::int64_t value) {
    Kokkos::atomic_max(&largest, value);
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each_into_total(int n, const Body& body) {
    each(n, [&](int i) {
      if (i < n) body(i);
    });
  }

  template <class T, int count, class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each_into_total(int n, const Feeds<count>& /*feeds*/,
                                                          int /*offset*/, const Body& body) {
    each_into_total(n, body);
  }

  /// The largest `value` among the threads that hold this span.
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION int largest_in_span(int value) const {
    int largest = value;
    if constexpr (sharing > 1) {
      Kokkos::parallel_reduce(
          Kokkos::ThreadVectorRange(team_, sharing), [value](int, int& own) { own = value; },
          Kokkos::Max<int>(largest));
    }
    return largest;
  }

  /// Runs over the whole strip, so that its arrays stay in registers. `read` pads it with zeros.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int /*n*/, const Body& body) {
    FUSESTEP_UNROLL
    for (int i = 0; i < strip; ++i) body(i);
  }

  template <class Real = float, int count, class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int n, const Feeds<count>& /*feeds*/, int /*offset*/,
                                               const Body& body) {
    each(n, body);
  }

  template <class T>
  using Pack = GpuPack<std::remove_const_t<T>, strip>;

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static Pack<T> read(T* source, int n) {
    Pack<T> pack{};
    if (is_whole_pack(source, n)) {
      copy_pack<T>(&pack, source);
    } else {
      each(n, [&](int i) {
        if (i < n) pack.set(i, source[i]);
      });
    }
    return pack;
  }

  template <class T, class Other>
  KOKKOS_FORCEINLINE_FUNCTION static Pack<T> as(const GpuPack<Other, strip>& other) {
    Pack<T> pack{};
    constexpr int shared_words =
        Kokkos::min(int{Pack<T>::word_count}, int{Pack<Other>::word_count});
    FUSESTEP_UNROLL
    for (int k = 0; k < shared_words; ++k) pack.words[k] = other.words[k];
    return pack;
  }

  template <class T, class Value>
  KOKKOS_FORCEINLINE_FUNCTION static void write(T* target, int n, const Value& value) {
    Pack<T> pack{};
    each(n, [&](int i) { pack.set(i, value(i)); });
    if (is_whole_pack(target, n)) {
      copy_pack<T>(target, &pack);
    } else {
      each(n, [&](int i) {
        if (i < n) target[i] = pack[i];
      });
    }
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* borrow(const GpuPack<T, strip>& pack, T* scratch) {
    each(strip, [&](int i) { scratch[i] = pack[i]; });
    return scratch;
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static void put(T* target, int n, const T* values) {
    write(target, n, [&](int i) { return values[i]; });
  }

 private:
  /// The elements that all lanes take in one turn.
  static constexpr int turn = gpu_lanes * strip;

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static bool is_whole_pack(T* address, int n) {
    // Two bytes do not fill a word, and copying the word would reach into the next thread's strip.
    if (strip * int{sizeof(T)} < Pack<T>::bytes) return false;
    const bool allows_pack =
        n == strip && reinterpret_cast<std::uintptr_t>(address) % Pack<T>::alignment == 0;
    // The host runs this walk only in tests, and would not fault as a GPU does.
    if (!FUSESTEP_DEVICE_PASS && is_aligned && !allows_pack) {
      Kokkos::abort("FuseStep: a kernel touches an array that is not among its feeds");
    }
    return is_aligned || allows_pack;
  }

  /// CUDA moves a pack in one instruction only if it is accessed as a Pack. Other compilers get a
  /// memcpy, since strict aliasing lets them assume that a Pack does not overlap the numbers.
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static void copy_pack(void* target, const void* source) {
    if constexpr (FUSESTEP_DEVICE_PASS && backend::kind == backend::Kind::cuda) {
      *static_cast<Pack<T>*>(target) = *static_cast<const Pack<T>*>(source);
    } else {
      __builtin_memcpy(static_cast<Pack<T>*>(target), static_cast<const Pack<T>*>(source),
                       sizeof(Pack<T>));
    }
  }

  /// The number of leading elements that fill whole turns, or 0 unless every array is aligned for
  /// whole packs.
  template <int arrays>
  KOKKOS_FORCEINLINE_FUNCTION static int aligned_part(int count, const Feeds<arrays>& feeds) {
    std::uintptr_t stray_bits = 0;
    FUSESTEP_UNROLL
    for (int k = 0; k < arrays; ++k) {
      const Feed& array = feeds.arrays[k];
      stray_bits |= array.element_bytes == 0 ? 1U : 0U;
      stray_bits |= reinterpret_cast<std::uintptr_t>(array.start) &
                    static_cast<std::uintptr_t>(array.element_bytes * strip - 1);
    }
    const bool is_whole = kinds != FeedKinds::irregular && stray_bits % gpu_access_bytes == 0;
    return is_whole ? count / turn * turn : 0;
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void share(int count, const Body& body) const {
    if constexpr (sharing > 1) {
      Kokkos::parallel_for(Kokkos::TeamVectorRange(team_, count), body);
    } else {
      Kokkos::parallel_for(Kokkos::TeamThreadRange(team_, count), body);
    }
  }

  /// Calls `body(lane, squares)` for each lane, and adds up the lanes in a fixed order.
  template <int sums, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void sum_lanes(double* totals, const Body& body) const {
    auto scratch = team_.team_scratch(0);  // a copy, so that each call is given the same memory
    auto* cells = static_cast<double*>(scratch.get_shmem(std::size_t{gpu_scratch_bytes}));
    share(gpu_lanes, [&](int lane) {
      PartialSum squares[sums];
      body(lane, squares);
      for (int k = 0; k < sums; ++k) cells[k * gpu_lanes + lane] = squares[k].total();
    });
    team_.team_barrier();

    // The lanes form a square: add up its columns, then its first row.
    constexpr int side = 16;
    static_assert(side * side == gpu_lanes);
    const auto add_line = [&](int first, int stride) {
      double sum = 0;
      for (int i = 0; i < side; ++i) sum += cells[first + i * stride];
      return sum;
    };
    share(sums * side, [&](int column) {
      const int first = column / side * gpu_lanes + column % side;
      cells[first] = add_line(first, side);
    });
    team_.team_barrier();
    share(sums, [&](int k) { totals[k] = add_line(k * gpu_lanes, 1); });
    team_.team_barrier();
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void strips_of_lane(int lane, int first, int count,
                                                         const Body& body) {
    const int end = sharing > 1 ? count + lane * strip : count;
    FUSESTEP_NO_UNROLL
    for (int offset = first + lane * strip; offset < end; offset += turn) {
      body(offset, count - offset < strip ? count - offset : strip);
    }
  }

  /// Takes the aligned strips first, in a loop with no test of length or alignment between a
  /// thread's loads. A second loop takes the rest.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void aligned_strips_first(int lane, int aligned, int count,
                                                        const Body& body) const {
    if constexpr (kinds != FeedKinds::irregular) {
      const GpuWalk<Team, strip, sharing, kinds, true> aligned_walk(team_);
      FUSESTEP_NO_UNROLL
      for (int start = 0; start < aligned; start += turn) {
        body(aligned_walk, start + lane * strip, strip);
      }
    }
    strips_of_lane(lane, aligned, count, [&](int offset, int n) { body(*this, offset, n); });
  }

  const Team& team_;
};

}  // namespace fusestep::detail
