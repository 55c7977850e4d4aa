// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../device/device.hpp"

#include <Kokkos_Core.hpp>

#include <cstdint>

// Matrix products, for a batch of matrices at a time. How one is summed depends on its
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

  template <class Space = Kokkos::AnonymousSpace>
  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION auto view(std::int64_t matrix) const {
    return Kokkos::View<Real**, Kokkos::LayoutLeft, Space, Kokkos::MemoryUnmanaged>(at(matrix),
                                                                                    rows, columns);
  }
};

// NOLINTBEGIN(performance-enum-size): kernels have no padding
enum class Transposed : std::int32_t { neither, first, second };
enum class Symmetry : std::int32_t { none, symmetric };
// NOLINTEND(performance-enum-size)

/// Turns the product of F and S into `of_product` F S + `of_first` F + `of_second` S. The numbers
/// lie in device memory, so that a graph follows them. Null stands for 1, 0 and 0.
struct Combination {
  const double* of_product = nullptr;
  const double* of_first = nullptr;
  const double* of_second = nullptr;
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

  [[nodiscard]] bool combines() const {
    return combination.of_first != nullptr || combination.of_second != nullptr;
  }

  /// Applies the combination to a run of one column of the result.
  KOKKOS_INLINE_FUNCTION void combine(std::int64_t matrix, std::int64_t row, std::int64_t column,
                                      std::int64_t length) const {
    Real* values = result.at(matrix, row, column);
    const auto of_product = Real(combination.of_product != nullptr ? *combination.of_product : 1);
    for (std::int64_t i = 0; i < length; ++i) values[i] *= of_product;
    const auto add = [&](const double* factor, const Matrices<Real>& addends) {
      if (factor == nullptr) return;
      const auto weight = Real(*factor);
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
