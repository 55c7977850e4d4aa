// SPDX-License-Identifier: Apache-2.0
#include "kernels/newton_schulz.hpp"

#include "device/launch.hpp"

#include <KokkosBlas3_gemm.hpp>

#include <utility>
#include <variant>

namespace fusestep::detail {
namespace {

/// Turns `square`, A A, into a I + b A + c A A.
template <class Real>
struct PolynomialKernel {
  static constexpr const char* label = "FuseStep::Muon::polynomial";
  const Polynomial<Real>* coefficients;
  const Real* gram;
  Real* square;
  std::int64_t side;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const {
    const auto [a, b, c] = *coefficients;
    square[i] = (i % (side + 1) == 0 ? a : Real(0)) + b * gram[i] + c * square[i];
  }
};

/// A column-major matrix: the layout on which gemm is fastest.
template <class Real>
struct Operand {
  Real* data;
  std::int64_t rows;
  std::int64_t columns;
};

template <class Real>
struct TransposeKernel {
  static constexpr const char* label = "FuseStep::Muon::transpose";
  Operand<Real> source;
  Real* target;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const {
    target[i] = source.data[i / source.columns + i % source.columns * source.rows];
  }
};

/// Afterwards `matrix` is its transpose, and `spare` is room for another of that shape.
template <class Real>
void transpose(const Device& device, Operand<Real>& matrix, Operand<Real>& spare) {
  launch_each(device, matrix.rows * matrix.columns, TransposeKernel<Real>{matrix, spare.data});
  std::swap(matrix.data, spare.data);
  std::swap(matrix.rows, matrix.columns);
  std::swap(spare.rows, spare.columns);
}

template <class Real>
void multiply(const Device& device, const char* a_mode, Operand<Real> a, const char* b_mode,
              Operand<Real> b, Operand<Real> product) {
  std::visit(
      [&]<class Space>(const Space& space) {
        const auto view = [](Operand<Real> matrix) {
          return Kokkos::View<Real**, Kokkos::LayoutLeft, Space, Kokkos::MemoryUnmanaged>(
              matrix.data, matrix.rows, matrix.columns);
        };
        backend::launch_teams(space, [&] {
          KokkosBlas::gemm(space, a_mode, b_mode, Real(1), view(a), view(b), Real(0),
                           view(product));
        });
      },
      device.execution().impl_instance());
}

}  // namespace

template <class Real>
Real* orthogonalise(const Device& device, const MatrixShape& shape, Real* workspace,
                    const Polynomial<Real>* coefficients, std::int64_t steps) {
  // Read as column-major, a row-major matrix is its transpose, whose result is the transposed one.
  const std::int64_t rows = shape.is_row_major ? shape.columns : shape.rows;
  const std::int64_t columns = shape.size() / rows;
  const std::int64_t side = shape.short_side();
  Operand<Real> matrix{workspace, rows, columns};
  Operand<Real> next{matrix.data + shape.size(), rows, columns};
  const Operand<Real> gram{next.data + shape.size(), side, side};
  const Operand<Real> polynomial{gram.data + side * side, side, side};
  // On a device, Kokkos Kernels sums the Gram matrix of a tall, thin one with atomic additions,
  // whose order changes from run to run.
  const bool transposes = rows > columns && !device.is_host();
  if (transposes) transpose(device, matrix, next);
  const bool is_wide = matrix.rows <= matrix.columns;

  for (std::int64_t step = 0; step < steps; ++step) {
    multiply(device, is_wide ? "N" : "T", matrix, is_wide ? "T" : "N", matrix, gram);
    // Both squares are symmetric, and the form with a transpose is the faster.
    multiply(device, "N", gram, "T", gram, polynomial);
    launch_each(device, side * side,
                PolynomialKernel<Real>{coefficients, gram.data, polynomial.data, side});
    if (is_wide) {
      multiply(device, "N", polynomial, "N", matrix, next);
    } else {
      multiply(device, "N", matrix, "T", polynomial, next);
    }
    std::swap(matrix, next);
  }
  if (transposes) transpose(device, matrix, next);
  return matrix.data;
}

template float* orthogonalise(const Device&, const MatrixShape&, float*, const Polynomial<float>*,
                              std::int64_t);
template double* orthogonalise(const Device&, const MatrixShape&, double*,
                               const Polynomial<double>*, std::int64_t);

}  // namespace fusestep::detail
