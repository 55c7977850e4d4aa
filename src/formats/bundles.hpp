// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/backend.hpp"
#include "coded_moments.hpp"
#include "float16_vector.hpp"

#include <fusestep/float16.hpp>

#include <Kokkos_Core.hpp>

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// The formats in a CPU's vector registers, written once for all widths with the compiler's vector
// types. Each conversion gives the bits of its scalar twin, but for the payload of a NaN.
//
// A function that takes or returns a vector must be forced inline: one that is left out of line is
// compiled for the baseline instruction set, and passes vectors differently.

#if FUSESTEP_HAS_BUNDLES

namespace fusestep::detail {

template <int bytes>
struct VectorTypes;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a number
#define FUSESTEP_VECTOR_TYPES(bytes)                                       \
  template <>                                                              \
  struct VectorTypes<bytes> {                                              \
    using Bytes = std::uint8_t __attribute__((vector_size(bytes)));        \
    using Halves = std::uint16_t __attribute__((vector_size(bytes)));      \
    using SignedHalves = std::int16_t __attribute__((vector_size(bytes))); \
    using Words = std::uint32_t __attribute__((vector_size(bytes)));       \
    using Pairs = std::uint64_t __attribute__((vector_size(bytes)));       \
    using Floats = float __attribute__((vector_size(bytes)));              \
  };
// NOLINTEND(bugprone-macro-parentheses)
FUSESTEP_VECTOR_TYPES(16)
FUSESTEP_VECTOR_TYPES(32)
FUSESTEP_VECTOR_TYPES(64)
#undef FUSESTEP_VECTOR_TYPES

#define FUSESTEP_BUNDLE_FUNCTION [[gnu::always_inline]] static inline

/// A bundle is as many elements as a register has bytes. It takes one register as 8-bit codes, two
/// as 16-bit numbers and four as floats.
template <int bytes>
class Bundles {
  using Bytes = typename VectorTypes<bytes>::Bytes;
  using Halves = typename VectorTypes<bytes>::Halves;
  using SignedHalves = typename VectorTypes<bytes>::SignedHalves;
  using Pairs = typename VectorTypes<bytes>::Pairs;
  using Floats = typename VectorTypes<bytes>::Floats;

 public:
  using Words = typename VectorTypes<bytes>::Words;
  static constexpr int length = bytes;

  /// Half a bundle as floats. A register moves elements cheaply only within each 16 bytes, so the
  /// first has elements 0 to 3, 8 to 11 and so on, and the second has the others.
  struct Wide {
    Words first, second;
  };
  /// Half a bundle as 16-bit numbers, in their order.
  using Narrow = Halves;
  static constexpr int half = bytes / 2;

  template <class Vector>
  FUSESTEP_BUNDLE_FUNCTION Vector load(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof(vector));
    return vector;
  }
  template <class Vector>
  FUSESTEP_BUNDLE_FUNCTION void store(void* target, Vector vector) {
    std::memcpy(target, &vector, sizeof(vector));
  }

  // fp32

  FUSESTEP_BUNDLE_FUNCTION Wide load_float32(const float* source) {
    const auto a = load<Words>(source);
    const auto b = load<Words>(source + half / 2);
    return {shuffle<EveryOtherQuad<0>>(a, b), shuffle<EveryOtherQuad<1>>(a, b)};
  }
  FUSESTEP_BUNDLE_FUNCTION void store_float32(float* target, const Wide& values) {
    store(target, shuffle<QuadsInTurn<0>>(values.first, values.second));
    store(target + half / 2, shuffle<QuadsInTurn<1>>(values.first, values.second));
  }

  /// Stores a bundle in register order, not element order, which suffices for element-wise work.
  FUSESTEP_BUNDLE_FUNCTION void spill(float* target, const Wide (&bundle)[2]) {
    FUSESTEP_UNROLL_STATE
    for (int part = 0; part < 2; ++part) {
      store(target + part * half, bundle[part].first);
      store(target + part * half + half / 2, bundle[part].second);
    }
  }
  FUSESTEP_BUNDLE_FUNCTION void fill(Wide (&bundle)[2], const float* source) {
    FUSESTEP_UNROLL_STATE
    for (int part = 0; part < 2; ++part) {
      bundle[part] = {load<Words>(source + part * half),
                      load<Words>(source + part * half + half / 2)};
    }
  }

  FUSESTEP_BUNDLE_FUNCTION Wide kept_in_state(const Wide& values, bool has_sign) {
    const std::uint32_t size = has_sign ? 0x7FFFFFFFU : 0xFFFFFFFFU;
    return {values.first & ~Words(Floats(values.first & size) < FLT_MIN),
            values.second & ~Words(Floats(values.second & size) < FLT_MIN)};
  }

  // fp16

  FUSESTEP_BUNDLE_FUNCTION Wide load_float16(const std::uint16_t* source) {
    float values[half];
    Float16Vector<bytes>::widen(source, values);
    Float16Vector<bytes>::widen(source + half / 2, values + half / 2);
    return load_float32(values);
  }
  FUSESTEP_BUNDLE_FUNCTION void store_float16(std::uint16_t* target, const Wide& wide) {
    float values[half];
    store_float32(values, wide);
    Float16Vector<bytes>::round(values, target);
    Float16Vector<bytes>::round(values + half / 2, target + half / 2);
  }

  // bf16. Its rounding works on 16-bit halves, twice as many to a register.

  FUSESTEP_BUNDLE_FUNCTION Wide join(Narrow upper, Narrow lower = Narrow{}) {
    return {Words(shuffle<Interleave<8, 0>>(lower, upper)),
            Words(shuffle<Interleave<8, 1>>(lower, upper))};
  }
  FUSESTEP_BUNDLE_FUNCTION Narrow lower_halves(const Wide& values) { return halves_of<0>(values); }
  FUSESTEP_BUNDLE_FUNCTION Narrow upper_halves(const Wide& values) { return halves_of<1>(values); }

  /// Rounds to bf16 by adding `nudges` to the lower 16 bits and truncating, as `upper_half` does.
  FUSESTEP_BUNDLE_FUNCTION Narrow round_with(const Wide& values, Narrow nudges) {
    return carry(upper_halves(values), overflows(lower_halves(values), nudges));
  }
  FUSESTEP_BUNDLE_FUNCTION Narrow round_to_even(const Wide& values) {
    return round_with(values, (upper_halves(values) & 1U) + 0x7FFFU);
  }

  /// Rounds a moment to bf16 with `nudges`. Values that `kept_in_state` would drop become 0.
  FUSESTEP_BUNDLE_FUNCTION Narrow round_moment(const Wide& values, Narrow nudges, bool has_sign) {
    return if_kept(round_with(values, nudges), upper_halves(values), has_sign);
  }

  FUSESTEP_BUNDLE_FUNCTION Wide join_remainders(Narrow weights, Narrow remainders) {
    return join(weights + negative(remainders), remainders);
  }
  /// The bf16 weights that go with `remainders`. Ties round away from zero, as in `rounded_half`.
  FUSESTEP_BUNDLE_FUNCTION Narrow round_for(Narrow remainders, const Wide& values) {
    return carry(upper_halves(values), negative(remainders));
  }

  /// Zeroes the remainders that no longer fit their weights; see `Weights::drop_stale_remainders`.
  FUSESTEP_BUNDLE_FUNCTION Narrow without_stale(Narrow remainders, Narrow weights) {
    const Halves size = weights & 0x7FFFU;
    const Halves extreme = larger(size, Halves(size + negative(remainders)));
    return remainders & Halves(extreme <= 0x7F7FU);
  }

  /// Selects `kept` where `a` equals `b`, and `other` elsewhere.
  FUSESTEP_BUNDLE_FUNCTION Wide where_equal(Narrow a, Narrow b, const Wide& kept,
                                            const Wide& other) {
    const Wide keeps = join(Halves(a == b), Halves(a == b));
    return {(kept.first & keeps.first) | (other.first & ~keeps.first),
            (kept.second & keeps.second) | (other.second & ~keeps.second)};
  }

  // Noise

  /// `start + i * stride` for each element i.
  FUSESTEP_BUNDLE_FUNCTION Wide wide_sequence(std::uint32_t start, std::uint32_t stride) {
    const Wide places = join(Halves{}, counting(std::make_index_sequence<half>()));
    return {places.first * stride + start, places.second * stride + start};
  }
  FUSESTEP_BUNDLE_FUNCTION Narrow narrow_sequence(std::uint16_t start, std::uint16_t stride) {
    return counting(std::make_index_sequence<half>()) * stride + start;
  }

  // 8 bits, a whole bundle at a time; see CodedMoment. In these, each 16 bytes of a register belong
  // to one group.

  FUSESTEP_BUNDLE_FUNCTION void decode(const CodedMoment& moment, int index, Wide (&bundle)[2]) {
    const auto codes = load<Bytes>(moment.codes + index);
    std::uint32_t exponents = 0;
    std::memcpy(&exponents, moment.bases + group_of(index), bytes / code_group);
    const auto spread = Bytes(Words{} + exponents);
    const Halves base = Halves(shuffle<ByteOfGroup>(spread, spread)) << 8U >> 1U;
    const Halves front =
        half_of(shuffle<Interleave<16, 0>>(Bytes{}, codes), base, moment.is_signed);
    const Halves back = half_of(shuffle<Interleave<16, 1>>(Bytes{}, codes), base, moment.is_signed);
    bundle[0] = join(Halves(shuffle<QuadsInTurn<0>>(Words(front), Words(back))));
    bundle[1] = join(Halves(shuffle<QuadsInTurn<1>>(Words(front), Words(back))));
  }

  /// As `CodedMoment::rounded`, after `kept_in_state`.
  FUSESTEP_BUNDLE_FUNCTION Narrow round_for_code(const Wide& values, Narrow noise, bool has_sign) {
    const Halves upper = upper_halves(values);
    const Halves carries = overflows(lower_halves(values), noise << 4U | 8U);
    return if_kept(unless_wrapped(upper + (noise >> 12U) - carries, upper), upper, has_sign);
  }

  FUSESTEP_BUNDLE_FUNCTION void encode(const CodedMoment& moment, int index,
                                       const Narrow (&halves)[2]) {
    const auto front = Halves(shuffle<EveryOtherQuad<0>>(Words(halves[0]), Words(halves[1])));
    const auto back = Halves(shuffle<EveryOtherQuad<1>>(Words(halves[0]), Words(halves[1])));
    Halves most = larger(Halves(front & 0x7FFFU), Halves(back & 0x7FFFU));
    most = larger(most, shuffle<Swap<4>>(most, most));
    most = larger(most, shuffle<Swap<2>>(most, most));
    most = larger(most, shuffle<Swap<1>>(most, most));
    const auto span = static_cast<std::uint16_t>(CodedMoment::span(moment.is_signed) << 7);
    const Halves base = excess(most & 0x7F80U, Halves{} + span);
    const auto exponents = Words(base >> 7U);
    const auto firsts = Bytes(shuffle<FirstOfEachQuad>(exponents, exponents));
    const std::uint32_t packed = Words(shuffle<FirstOfEachWord>(firsts, firsts))[0];
    std::memcpy(moment.bases + group_of(index), &packed, bytes / code_group);
    const auto in_turn = Bytes(code_of(front, base, moment.is_signed) >> 8U |
                               (code_of(back, base, moment.is_signed) & 0xFF00U));
    store(moment.codes + index, shuffle<EvenThenOdd<16>>(in_turn, in_turn));
  }

 private:
  // Each of these says which of the 2 n elements of two vectors goes to place i. `lane` elements
  // fill 16 bytes, and a quad is four words.

  template <int lane, int part>
  struct Interleave {
    static constexpr int from(int i, int n) {
      return i / lane * lane + part * lane / 2 + i % lane / 2 + i % 2 * n;
    }
  };
  template <int lane, int first>
  struct EveryOther {
    static constexpr int from(int i, int n) {
      return i / lane * lane + i % (lane / 2) * 2 + first + i / (lane / 2) % 2 * n;
    }
  };
  template <int lane>
  struct EvenThenOdd {
    static constexpr int from(int i, int /*n*/) {
      return i / lane * lane + i % (lane / 2) * 2 + i / (lane / 2) % 2;
    }
  };
  struct FirstOfEachQuad {
    static constexpr int from(int i, int n) { return i * 4 % n; }
  };
  struct FirstOfEachWord {
    static constexpr int from(int i, int /*n*/) { return i / 16 * 16 + i * 4 % 16; }
  };
  template <int first>
  struct EveryOtherQuad {
    static constexpr int from(int i, int /*n*/) { return i / 4 * 8 + first * 4 + i % 4; }
  };
  template <int part>
  struct QuadsInTurn {
    static constexpr int from(int i, int n) {
      const int place = part * n + i;
      return place / 8 * 4 + place % 4 + place / 4 % 2 * n;
    }
  };
  template <int distance>
  struct Swap {
    static constexpr int from(int i, int /*n*/) { return i ^ distance; }
  };
  struct ByteOfGroup {
    static constexpr int from(int i, int /*n*/) { return i / 16 * 16 + i / 16; }
  };

  template <class Order, class Vector, std::size_t... places>
  FUSESTEP_BUNDLE_FUNCTION Vector shuffle(Vector a, Vector b,
                                          std::index_sequence<places...> /*all*/) {
    return FUSESTEP_SHUFFLE(Vector, a, b, Order::from(places, sizeof...(places))...);
  }
  template <class Order, class Vector>
  FUSESTEP_BUNDLE_FUNCTION Vector shuffle(Vector a, Vector b) {
    return shuffle<Order>(a, b, std::make_index_sequence<bytes / sizeof(a[0])>());
  }

  template <int which>
  FUSESTEP_BUNDLE_FUNCTION Halves halves_of(const Wide& values) {
    const auto first = Halves(values.first);
    const auto second = Halves(values.second);
    if constexpr (bytes == 16) {
      return shuffle<EveryOther<8, which>>(first, second);
    } else {  // x86 has no instruction for that, and this way both halves share a step
      return Halves(shuffle<Interleave<2, which>>(Pairs(shuffle<EvenThenOdd<8>>(first, first)),
                                                  Pairs(shuffle<EvenThenOdd<8>>(second, second))));
    }
  }

  template <std::size_t... places>
  FUSESTEP_BUNDLE_FUNCTION Halves counting(std::index_sequence<places...> /*all*/) {
    return Halves{places...};
  }

  template <class Vector>
  FUSESTEP_BUNDLE_FUNCTION Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
  }
  FUSESTEP_BUNDLE_FUNCTION Halves excess(Halves a, Halves b) { return larger(a, b) - b; }
  /// All ones where the top bit is set.
  FUSESTEP_BUNDLE_FUNCTION Halves negative(Halves a) { return Halves(SignedHalves(a) >> 15); }

  /// All ones where the sum does not fit.
  FUSESTEP_BUNDLE_FUNCTION Halves overflows(Halves a, Halves b) {
    if constexpr (bytes == 64) return Halves(a > Halves(~b));
    return Halves(SignedHalves(a ^ 0x8000U) > SignedHalves(b ^ 0x7FFFU));  // it has no other test
  }

  /// Leaves a NaN as it was `before`, if rounding it up has wrapped it round to a zero.
  FUSESTEP_BUNDLE_FUNCTION Halves unless_wrapped(Halves raised, Halves before) {
    return Halves(larger(SignedHalves(larger(raised, before)), SignedHalves(before)));
  }

  /// Adds 1 where `carries` is all ones.
  FUSESTEP_BUNDLE_FUNCTION Halves carry(Halves upper, Halves carries) {
    return unless_wrapped(upper - carries, upper);
  }

  /// Zeroes `rounded` where `kept_in_state` drops the float that has this upper half.
  FUSESTEP_BUNDLE_FUNCTION Halves if_kept(Halves rounded, Halves upper, bool has_sign) {
    if (has_sign) return (upper & 0x7F80U) == 0 ? Halves{} : rounded;
    const Halves if_nan = upper > 0xFF80U ? upper : Halves{};  // it may have a sign
    return SignedHalves(upper) < 0x80 ? if_nan : rounded;
  }

  FUSESTEP_BUNDLE_FUNCTION unsigned group_of(int index) {
    return static_cast<unsigned>(index) / code_group;
  }

  // In these two, a code is the upper byte of 16 bits.

  FUSESTEP_BUNDLE_FUNCTION Halves half_of(Bytes codes, Halves base, bool has_sign) {
    if (!has_sign) return base + (Halves(codes) >> 4U);
    const Halves sign_and_size = Halves(SignedHalves(codes) >> 4) & 0x87F0U;
    return (Halves(codes) & 0x7F00U) == 0 ? Halves{} : base + sign_and_size;
  }

  FUSESTEP_BUNDLE_FUNCTION Halves code_of(Halves halves, Halves base, bool has_sign) {
    const Halves size = excess(halves & 0x7FFFU, base) << 4U;
    return has_sign ? Halves(size | (halves & 0x8000U)) : size;
  }
};

#undef FUSESTEP_BUNDLE_FUNCTION

}  // namespace fusestep::detail

#endif
