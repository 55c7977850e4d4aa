// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"

#include <fusestep/rules.hpp>

#include <Kokkos_Core.hpp>

#include <cstdint>
#include <type_traits>

// The matrix products of Muon, for a batch of matrices at a time. How one is summed depends on its
// shape alone, and not on the batch or the threads.

namespace fusestep::detail {

/// Column-major matrices of one shape, `room` elements apart.
template <class Real>
struct Matrices {
  Real* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t room;

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Real* at(std::int64_t matrix, std::int64_t row = 0,
                                                     std::int64_t column = 0) const {
    return data + matrix * room + column * rows + row;
  }
};

// NOLINTBEGIN(performance-enum-size): kernels have no padding
enum class Transposed : std::int32_t { neither, first, second };
enum class Symmetry : std::int32_t { none, symmetric };
/// A number made of the coefficients of one Newton-Schulz iteration, and the next one's a.
enum class Factor : std::int32_t { zero, one, a, b, c, next_a, a_times_next_a };
// NOLINTEND(performance-enum-size)

/// Turns the product of F and S into `of_product` F S + `of_first` F + `of_second` S.
struct Combination {
  const Muon* settings = nullptr;  ///< in device memory, so that a graph follows them
  std::int32_t iteration = 0;
  Factor of_product = Factor::one;
  Factor of_first = Factor::zero;
  Factor of_second = Factor::zero;

  [[nodiscard]] KOKKOS_INLINE_FUNCTION double value(Factor factor) const {
    switch (factor) {
      case Factor::zero: return 0;
      case Factor::one: return 1;
      case Factor::a: return coefficient(iteration, 0);
      case Factor::b: return coefficient(iteration, 1);
      case Factor::c: return coefficient(iteration, 2);
      case Factor::next_a: return coefficient(iteration + 1, 0);
      default: return coefficient(iteration, 0) * coefficient(iteration + 1, 0);
    }
  }

 private:
  [[nodiscard]] KOKKOS_INLINE_FUNCTION double coefficient(int step, int which) const {
    if (step < int{std::extent_v<decltype(Muon::ns_schedule)>}) {
      const double* row = settings->ns_schedule[step];
      if (row[0] != 0 || row[1] != 0 || row[2] != 0) return row[which];
    }
    if (which == 0) return settings->ns_a;
    return which == 1 ? settings->ns_b : settings->ns_c;
  }
};

template <class Real>
struct Product {
  Matrices<Real> first, second, result;
  std::int64_t count;
  Combination combination;  ///< a factor that it adds has the result's shape, or is symmetric
  Transposed transposed;
  Symmetry symmetry;  ///< of the result

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t terms() const {
    return transposed == Transposed::first ? first.rows : first.columns;
  }

  [[nodiscard]] bool combines() const { return combination.settings != nullptr; }

  /// Applies the combination to a run of one column of the result.
  KOKKOS_INLINE_FUNCTION void combine(std::int64_t matrix, std::int64_t row, std::int64_t column,
                                      std::int64_t length) const {
    Real* values = result.at(matrix, row, column);
    const auto of_product = Real(combination.value(combination.of_product));
    for (std::int64_t i = 0; i < length; ++i) values[i] *= of_product;
    const auto add = [&](Factor factor, const Matrices<Real>& addends) {
      if (factor == Factor::zero) return;
      const auto weight = Real(combination.value(factor));
      const Real* run = addends.at(matrix, row, column);
      for (std::int64_t i = 0; i < length; ++i) values[i] += weight * run[i];
    };
    add(combination.of_first, first);
    add(combination.of_second, second);
  }
};

template <class Real>
void multiply(const Device& device, const Product<Real>& product);

/// On a CPU, in a build with a BLAS. Returns false for matrices beyond its 32-bit sizes.
template <class Real>
bool multiply_with_blas(const Device& device, const Product<Real>& product);

}  // namespace fusestep::detail
