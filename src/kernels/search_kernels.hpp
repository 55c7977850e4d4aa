// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"
#include "../formats/fixed_point.hpp"
#include "tables.hpp"

#include <cstdint>
#include <type_traits>

// The sweeps of a line search. They work on g sqrt(P) and s / sqrt(P), where P is the step factor,
// which makes P the starting matrix. A cell is *held* if it is frozen, or lies at a bound with its
// gradient pointing outwards. Sums leave such cells out.

namespace fusestep::detail {

// The lowest bit of a stored gradient says whether its cell is held. That saves an array, and keeps
// the sums right if the caller changes a bound.

template <class Real>
using BitsOf = std::conditional_t<sizeof(Real) == 8, std::uint64_t, std::uint32_t>;

// These use integers and no bools, since GCC would not vectorise loops that mix the two widths.

template <class Real>
KOKKOS_FORCEINLINE_FUNCTION BitsOf<Real> held_bit(Real stored) {
  return __builtin_bit_cast(BitsOf<Real>, stored) & 1U;
}

template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real with_held_bit(Real gradient, BitsOf<Real> bit) {
  return __builtin_bit_cast(Real,
                            (__builtin_bit_cast(BitsOf<Real>, gradient) & ~BitsOf<Real>{1}) | bit);
}

template <class Real>
KOKKOS_FORCEINLINE_FUNCTION Real unless_held(Real stored, Real value) {
  return __builtin_bit_cast(Real, __builtin_bit_cast(BitsOf<Real>, value) & (held_bit(stored) - 1));
}

/// A stored step and change of the gradient.
struct Pair {
  std::int64_t slot = 0;  ///< which of their arrays' copies
  double step_top = 0;    ///< a power of two that no element exceeds
  double change_top = 0;
  double of_step = 0;  ///< its coefficient in the direction
  double of_change = 0;
};

/// What a sweep is told. It lies in device memory, and its pairs follow it.
struct SearchCall {
  double gradient_factor = 1;  ///< turns the summed gradient into the search's units
  double step_unit = 1;
  std::int64_t accepted_slot = 0;  ///< of the gradients
  std::int64_t pairs = 0;
  std::int64_t tallies = 0;  ///< for each thread

  // For measuring.
  Pair spare{};  ///< gets the trial's step and change
  double gradient_top = 0;
  double accepted_top = 0;  ///< of the accepted gradient
  bool is_trial = false;    ///< otherwise the step and the change are zero
  bool corrects_sums = false;

  // For moving.
  double of_gradient = 0;
  double length = 0;
  bool accepts = false;   ///< the present weights become the accepted ones first
  bool compares = false;  ///< it sets no weight, and raises its one magnitude if it would
};

/// The places of a survey's magnitudes, over the cells that are not held.
struct Surveyed {
  enum : std::uint8_t {
    gradient,
    move,            ///< of P g
    move_per_width,  ///< between the cell's bounds
    weight,
    sensitivity,  ///< of g times the weight
    is_outside,   ///< of the bounds
    has_negative_factor,
    count
  };
};

/// The places of a measurement's sums and magnitudes. `o` is the accepted gradient.
struct Measured {
  enum : std::uint8_t { s_o, g_g, s_s, changed_cells, own_sums };
  /// The largest elements of the held cells count in the last two only.
  enum : std::uint8_t { free_gradient, step, change, gradient };
  enum : std::uint8_t { s_g, y_g, s_y, y_y, sums_of_pair };

  /// Those of a pair with the new g and y. The new pair comes after the others.
  KOKKOS_INLINE_FUNCTION static std::int64_t of_pair(std::int64_t pair) {
    return own_sums + sums_of_pair * pair;
  }
  /// How s.y and then y.y of two pairs change, as cells become free or held.
  KOKKOS_INLINE_FUNCTION static std::int64_t of_correction(std::int64_t pairs, std::int64_t older,
                                                           std::int64_t newer) {
    return of_pair(pairs + 1) + newer * (newer + 1) + 2 * older;
  }
};

struct SearchRoom {
  const SearchCall* call;
  Span<const Pair> pairs;
  Span<Tally> tallies;  ///< a row for each thread, and as many again for what does not count
};

/// Finds the sizes from which a search takes its units and its first step.
void launch_survey(const Device& device, const Tables& tables, std::int64_t chunks,
                   SearchRoom room);
/// Stores the trial's gradient, step and change, and sums their products with all pairs.
void launch_measure_trial(const Device& device, const Tables& tables, std::int64_t chunks,
                          SearchRoom room);
/// Sets the weights to a point of the direction from the accepted ones, within the bounds.
void launch_move(const Device& device, const Tables& tables, std::int64_t chunks, SearchRoom room);

}  // namespace fusestep::detail
