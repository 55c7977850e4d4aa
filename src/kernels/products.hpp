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

/// That of one Newton-Schulz iteration, a I + b A + c A A, or none.
struct Polynomial {
  const Muon* settings = nullptr;  ///< in device memory, so that a graph follows them
  std::int64_t iteration = 0;

  template <class Real>
  struct Coefficients {
    Real a, b, c;

    /// An element of the result, from those of A and A A.
    KOKKOS_FORCEINLINE_FUNCTION Real operator()(bool is_diagonal, Real gram, Real square) const {
      return (is_diagonal ? a : Real(0)) + b * gram + c * square;
    }
  };

  template <class Real>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Coefficients<Real> coefficients() const {
    if (iteration < std::int64_t{std::extent_v<decltype(Muon::ns_schedule)>}) {
      const double* row = settings->ns_schedule[iteration];
      if (row[0] != 0 || row[1] != 0 || row[2] != 0)
        return {Real(row[0]), Real(row[1]), Real(row[2])};
    }
    return {Real(settings->ns_a), Real(settings->ns_b), Real(settings->ns_c)};
  }
};

// NOLINTBEGIN(performance-enum-size): kernels have no padding
enum class Transposed : std::int32_t { neither, first, second };
enum class Symmetry : std::int32_t { none, symmetric };
// NOLINTEND(performance-enum-size)

template <class Real>
struct Product {
  Matrices<Real> first, second, result;
  std::int64_t count;
  Polynomial polynomial;  ///< if given, both factors are A, and the result is the polynomial
  Transposed transposed;
  Symmetry symmetry;  ///< of the result

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION std::int64_t terms() const {
    return transposed == Transposed::first ? first.rows : first.columns;
  }
};

template <class Real>
void multiply(const Device& device, const Product<Real>& product);

/// On a CPU, in a build with a BLAS. Returns false for matrices beyond its 32-bit sizes.
template <class Real>
bool multiply_with_blas(const Device& device, const Product<Real>& product);

}  // namespace fusestep::detail
