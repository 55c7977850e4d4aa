// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/streams.hpp"

#include <Kokkos_Core.hpp>

#include <cstddef>
#include <cstdint>

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define FUSESTEP_UNROLL _Pragma("unroll")
#else
#define FUSESTEP_UNROLL
#endif

namespace fusestep::detail {

/// A chunk is dealt to this many lanes whatever the team's size, which keeps its sums the same.
inline constexpr int gpu_lanes = 256;
inline constexpr std::size_t gpu_scratch_bytes = sizeof(double) * 2 * gpu_lanes;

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

/// How a team goes over a chunk: neighbouring threads take neighbouring strips, which live in
/// registers and move 16 bytes at a time. CpuWalk describes the members.
template <class Team, int strip_length>
class GpuWalk {
 public:
  static constexpr bool is_one_thread = false;
  static constexpr bool is_avx2 = false;
  static constexpr bool is_avx512 = false;
  static constexpr int strip = strip_length;

  class Squares {
   public:
    template <class Real>
    KOKKOS_FORCEINLINE_FUNCTION void add(const Real* values, int n, Stream /*stream*/ = {},
                                         int /*offset*/ = 0) {
      each(n, [&](int i) {
        const double value = i < n ? values[i] : Real(0);
        sum_ += value * value;
      });
    }
    [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION double total() const { return sum_; }

   private:
    double sum_ = 0;
  };

  KOKKOS_FORCEINLINE_FUNCTION explicit GpuWalk(const Team& team) : team_(team) {}

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void strips(int count, const Body& body) const {
    share(gpu_lanes, [&](int lane) { strips_of_lane(lane, count, body); });
  }

  template <int sums, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void sum_strips(int count, double* totals, const Body& body) const {
    auto scratch = team_.team_scratch(0);  // a copy, so that each call is given the same memory
    auto* cells = static_cast<double*>(scratch.get_shmem(std::size_t{gpu_scratch_bytes}));
    share(gpu_lanes, [&](int lane) {
      Squares squares[sums];
      strips_of_lane(lane, count, [&](int offset, int n) { body(offset, n, squares); });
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

  template <class Term, class Finish>
  KOKKOS_FORCEINLINE_FUNCTION void add_up(std::int64_t count, const Term& term,
                                          const Finish& finish) const {
    using Sum = decltype(term(0));
    Sum sum{};
    Kokkos::parallel_reduce(
        Kokkos::TeamThreadRange(team_, count),
        [&](std::int64_t i, Sum& partial) { partial += term(i); }, AddReducer<Sum>{&sum});
    Kokkos::single(Kokkos::PerTeam(team_), [&] { finish(sum); });
  }

  /// Runs over the whole strip, so that its arrays stay in registers. `read` pads it with zeros.
  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int /*n*/, const Body& body) {
    FUSESTEP_UNROLL
    for (int i = 0; i < strip; ++i) body(i);
  }

  template <int count, class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void each(int n, const Streams<count>& /*streams*/,
                                               int /*offset*/, const Body& body) {
    each(n, body);
  }

  template <class T>
  struct alignas(sizeof(T) * strip < 16 ? sizeof(T) * strip : 16) Pack {
    T values[strip];
    KOKKOS_FORCEINLINE_FUNCTION T operator[](int i) const { return values[i]; }
  };

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static Pack<T> read(const T* source, int n) {
    if (is_whole_pack(source, n)) return *reinterpret_cast<const Pack<T>*>(source);
    Pack<T> pack;
    each(n, [&](int i) { pack.values[i] = i < n ? source[i] : T(0); });
    return pack;
  }

  template <class T, class Value>
  KOKKOS_FORCEINLINE_FUNCTION static void write(T* target, int n, const Value& value) {
    Pack<T> pack;
    each(n, [&](int i) { pack.values[i] = value(i); });
    if (is_whole_pack(target, n)) {
      *reinterpret_cast<Pack<T>*>(target) = pack;
    } else {
      each(n, [&](int i) {
        if (i < n) target[i] = pack[i];
      });
    }
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static T* borrow(T* source, int n, T* scratch) {
    const Pack<T> pack = read(source, n);
    each(n, [&](int i) { scratch[i] = pack[i]; });
    return scratch;
  }

  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static void put(T* target, int n, const T* values) {
    write(target, n, [&](int i) { return values[i]; });
  }

 private:
  template <class T>
  KOKKOS_FORCEINLINE_FUNCTION static bool is_whole_pack(const T* address, int n) {
    return n == strip && reinterpret_cast<std::uintptr_t>(address) % alignof(Pack<T>) == 0;
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION void share(int count, const Body& body) const {
    Kokkos::parallel_for(Kokkos::TeamThreadRange(team_, count), body);
  }

  template <class Body>
  KOKKOS_FORCEINLINE_FUNCTION static void strips_of_lane(int lane, int count, const Body& body) {
    for (int offset = lane * strip; offset < count; offset += gpu_lanes * strip) {
      body(offset, count - offset < strip ? count - offset : strip);
    }
  }

  const Team& team_;
};

}  // namespace fusestep::detail
